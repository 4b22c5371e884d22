"use strict";
const data = JSON.parse(document.getElementById("data").textContent);
const SHOWN = 6;
const BARS = 50;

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

function card(index, tone, { score, reason } = {}) {
  const found = data.cards[index];
  const image = data.images[found.image];
  return el(`figure.${tone}`, {},
    image && el("img", { src: `data:image/jpeg;base64,${image}`, alt: found.key }),
    el("figcaption", {},
      el("div", {}, el("b.key", {}, found.key), score && el("span.score", {}, score)),
      found.text && el("p.text", { title: found.text }, found.text),
      reason && found.reason && el("p.reason", { title: found.reason }, found.reason)));
}

function heading() {
  const lost = (status) => sum(data.losses.filter((loss) => loss.status === status));
  const totals = {
    samples: data.samples,
    kept: data.samples - sum(data.losses),
    filtered: lost("filtered"),
    failed: lost("failed"),
  };
  return el("header", {},
    el("div", {},
      el("h1", {}, data.name),
      el("p.note", {}, `embedding-assets report on ${counted(data.shards, "shard")}`)),
    el("div.totals", {}, Object.entries(totals).map(([name, count]) =>
      el(`div.${name}`, {}, el("b", {}, number(count)), el("span.note", {}, name)))));
}

function funnel() {
  const part = (name, count) => el(name, { style: `width: ${(100 * count) / (data.samples || 1)}%` });
  const step = (name, label, parts, text) =>
    el(name, {}, label, el("div.track", {}, parts), el("span", {}, text));
  let left = data.samples;
  const source = step("div.step", el("b", {}, "Source"), part("i", left), counted(left, "sample"));
  const losses = data.losses.map((loss) => {
    left -= loss.count;
    const isFilter = data.filters.some((filter) => filter.name === loss.code);
    const link = el("a", { href: isFilter ? `#filter-${loss.code}` : "#failures" }, loss.code);
    const parts = [part("i.left", left), part("i.lost", loss.count)];
    return step(`div.step.${loss.status}`, link, parts, `−${number(loss.count)} ${loss.status}`);
  });
  const kept = `${number(left)} (${share(left, data.samples)})`;
  const exports = data.exports.map((found) => step(
    "div.step", el("span", {}, `→ ${found.name}`), !found.behind && part("i.kept", left),
    found.behind ? "not up to date" : `${counted(found.files, "file")}, ${size(found.bytes)}`));
  return el("section", { id: "funnel" }, el("h2", {}, "From source to export"), source, losses,
    step("div.step.kept", el("b", {}, "Kept"), part("i", left), kept), exports);
}

// A gate's stops lie between whole numbers, and are shown as the least that passes.
const stopText = (slider, index) => String(slider.stops[index] + (slider.whole ? 0.5 : 0));

function histogram(slider) {
  const last = slider.stops.length - 1;
  const above = (index) => (index <= 0 ? slider.scored : index >= last ? 0 : slider.above[index]);
  const width = Math.ceil(last / BARS);
  const edges = slider.stops.map((_, index) => index)
    .filter((index) => index === 0 || index === last || (index - slider.start) % width === 0);
  const spans = edges.slice(1).map((end, index) => [edges[index], end]);
  const tallest = Math.max(...spans.map(([from, to]) => above(from) - above(to)));
  const [upper, lower] = slider.keepsAbove ? ["kept", "filtered"] : ["filtered", "kept"];
  const at = (index) => `left: ${(100 * index) / last}%`;
  const plot = el("div.plot", {});

  function draw(chosen) {
    const bars = spans.map(([from, to]) => {
      const count = above(from) - above(to);
      const over = above(Math.min(Math.max(chosen, from), to)) - above(to);
      const height = count ? Math.max(2, (100 * count) / tallest) : 0;
      const title = `${stopText(slider, from)} to ${stopText(slider, to)}: ${number(count)}`;
      return el("div.bar", { title, style: `flex-grow: ${to - from}; height: ${height}%` },
        el(`i.${upper}`, { style: `flex: ${over}` }), el(`i.${lower}`, { style: `flex: ${count - over}` }));
    });
    const shift = `transform: translateX(-${(100 * slider.start) / last}%)`;
    const label = el("span", { style: shift }, `this run: ${stopText(slider, slider.start)}`);
    const marks = [
      slider.hasCut && el("div.mark", { style: at(slider.start) }, label),
      slider.movable && el("div.mark.chosen", { style: at(chosen) }),
    ];
    plot.replaceChildren(...bars, ...marks.filter(Boolean));
  }
  draw(slider.start);
  return { plot, draw };
}

function axis(slider, middle) {
  const ends = [0, slider.stops.length - 1].map((index) => el("span", {}, stopText(slider, index)));
  return el("div.axis.note", {}, ends[0], middle, ends[1]);
}

function side(slider, examples, isAbove, count) {
  const passes = isAbove === slider.keepsAbove;
  const tone = passes ? "kept" : "filtered";
  const digits = slider.whole ? 0 : Math.max(3, 1 - Math.floor(Math.log10(slider.stops[1] - slider.stops[0])));
  return el(`div.side.${tone}`, {},
    el("h3", {}, `${isAbove ? "Above" : "Below"}: ${number(count)} ${passes ? "kept" : "dropped"}`),
    el("div.cards", {}, examples.map((example) =>
      card(example.card, tone, { score: example.score.toFixed(digits) }))));
}

function explorer(filter) {
  const { slider } = filter;
  const { plot, draw } = histogram(slider);
  if (!slider.movable) {
    return [plot, axis(slider, el("span", {}, "cosine of each dropped sample with its original"))];
  }
  const input = el("input", { type: "range", min: 0, max: slider.stops.length - 1, step: 1 });
  input.ariaLabel = `Threshold of ${filter.name}`;
  const verdict = el("p.verdict", { ariaLive: "polite" });
  const sides = el("div.sides", {});
  const reset = el("button", { type: "button", onclick: () => show(slider.start) }, "reset");

  function show(index) {
    const stop = slider.stops[index];
    const above = slider.above[index];
    const passing = slider.keepsAbove ? above : slider.scored - above;
    input.value = index;
    input.ariaValueText = stopText(slider, index);
    reset.disabled = index === slider.start;
    verdict.replaceChildren(
      slider.whole ? "A minimum of " : "A threshold of ",
      el("b.threshold", {}, stopText(slider, index)), slider.exact ? " keeps " : " keeps at most ",
      el("b.count", {}, number(passing)),
      ` of ${number(filter.reached)} (${share(passing, filter.reached)}).`);
    const lower = slider.examples.filter((example) => example.score <= stop);
    sides.replaceChildren(
      side(slider, lower.slice(-SHOWN).reverse(), false, slider.scored - above),
      side(slider, slider.examples.slice(lower.length, lower.length + SHOWN), true, above));
    draw(index);
  }
  input.oninput = () => show(input.valueAsNumber);
  show(slider.start);
  const notes = [
    slider.exact ? "The count is exact." : "The count leaves out this filter's other limit, so it is an upper bound.",
    !filter.last && "Later filters may drop more.",
    slider.examples.length < slider.scored
      ? `Shown are the nearest to the threshold of the ${number(slider.examples.length)} samples in this file.`
      : "Shown are the samples nearest to the threshold.",
  ];
  return [verdict, plot, input, axis(slider, reset), sides, el("p.note", {}, notes.filter(Boolean).join(" "))];
}

function groups(filter) {
  if (!filter.groupCount) return [];
  const all = counted(filter.groupCount, "group");
  const some = filter.groups.length < filter.groupCount;
  return [
    el("p", {}, some ? `The largest ${filter.groups.length} of ${all}.` : `${all} of copies.`),
    el("div.groups", {}, filter.groups.map((group) => el("div.group", {},
      el("h3", {}, `1 kept, ${number(group.count)} dropped`),
      el("div.cards", {}, card(group.kept, "kept", { score: "original" }),
        group.copies.map((copy) => card(copy, "filtered", { reason: true })))))),
  ];
}

function filterSection(filter) {
  const options = Object.entries(filter.options).map(([name, value]) =>
    el("code", {}, `${name}: ${typeof value === "string" ? value : JSON.stringify(value)}`));
  return el("section", { id: `filter-${filter.name}` },
    el("h2", {}, filter.name),
    el("p.note", {}, `In this run it dropped ${number(filter.dropped)} of the ${counted(filter.reached, "sample")} that reached it.`),
    el("div.options", {}, filter.kind !== filter.name && el("code", {}, `kind: ${filter.kind}`), options),
    filter.slider && explorer(filter), groups(filter));
}

function failures() {
  return data.failures.length > 0 && el("section", { id: "failures" },
    el("h2", {}, "Failed, or unusable as given"),
    data.failures.map((found) => el(`div.${found.status}`, {},
      el("h3", {}, `${found.code}: ${number(found.count)} ${found.status}`),
      el("div.cards", {}, found.cards.map((index) => card(index, found.status, { reason: true }))))));
}

function columns() {
  const titles = ["Column", "Model", "Commit or digest", "Samples", "Size"];
  const row = (column) => {
    const commit = el("code", { title: column.commit }, column.commit.slice(0, 12));
    const values = [column.name, column.model, commit, number(column.samples), size(column.bytes)];
    return el("tr", {}, values.map((value, index) => {
      const cell = el("td", {}, value);
      cell.dataset.label = titles[index];
      return cell;
    }));
  };
  return data.columns.length > 0 && el("section", { id: "columns" },
    el("h2", {}, "Columns"),
    el("table", {},
      el("thead", {}, el("tr", {}, titles.map((title) => el("th", {}, title)))),
      el("tbody", {}, data.columns.map(row))));
}

document.title = `${data.name}: embedding-assets report`;
document.querySelector("main").replaceWith(el("main", {},
  heading(), data.warnings.map((warning) => el("p.warning", {}, warning)),
  funnel(), data.filters.map(filterSection), failures(), columns()));
