"use strict";
// The page's data, and what all parts of its script use to show it.
const data = JSON.parse(document.getElementById("data").textContent);

// Strings become text nodes, so nothing in the data is ever read as markup.
function el(name, properties, ...children) {
  const [tag, ...classes] = name.split(".");
  const node = Object.assign(document.createElement(tag), properties);
  node.classList.add(...classes);
  node.append(...children.flat().filter(Boolean));
  return node;
}

const number = (count) => count.toLocaleString("en-US");
const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
const share = (part, whole) => `${whole ? +((100 * part) / whole).toFixed(1) : 0}%`;
const sum = (losses) => losses.reduce((total, loss) => total + loss.count, 0);

function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log10(bytes || 1) / 3));
  return `${+(bytes / 1000 ** power).toFixed(1)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}
