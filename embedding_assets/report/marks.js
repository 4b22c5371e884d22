// The user marks samples to keep or to drop, and saves the two lists that `overrides` reads.
const CHOICES = ["keep", "drop"];
const marks = new Map(CHOICES.flatMap((choice) => data.overrides[choice].keys.map((key) => [key, choice])));
const markedKeys = (choice) => [...marks].filter(([, own]) => own === choice).map(([key]) => key).sort();
const keyOfFigure = new WeakMap();
const saveButtons = {};
const unsaved = new Set();

function showMark(figure) {
  const mark = marks.get(keyOfFigure.get(figure));
  figure.dataset.mark = mark ?? "";
  for (const button of figure.querySelectorAll("button")) button.ariaPressed = button.value === mark;
}

function showCounts() {
  for (const [choice, button] of Object.entries(saveButtons)) {
    const state = unsaved.has(choice) ? ", not saved yet" : "";
    button.textContent = `Save ${data.overrides[choice].file} (${number(markedKeys(choice).length)}${state})`;
  }
}

// Choosing the mark that a sample has already takes it away.
function mark(key, choice) {
  const before = marks.get(key);
  if (!choice || before === choice) marks.delete(key);
  else marks.set(key, choice);
  for (const changed of [before, choice]) if (changed) unsaved.add(changed);
  document.querySelectorAll("figure[data-mark]").forEach(showMark);
  showCounts();
}

function markable(found, figure) {
  const key = "mark" in found ? found.mark : found.key;
  if (key === null) return figure;
  keyOfFigure.set(figure, key);
  figure.tabIndex = 0;
  figure.append(el("div.marks", {}, CHOICES.map((choice) =>
    el("button", { type: "button", value: choice, tabIndex: -1, ariaLabel: `${choice} ${found.key}`, onclick: () => mark(key, choice) }))));
  figure.onkeydown = (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    const pressed = event.key.toLowerCase();
    const step = { arrowright: 1, arrowleft: -1 }[pressed];
    if (step) {
      const all = [...document.querySelectorAll("figure[data-mark]")];
      all[all.indexOf(figure) + step]?.focus();
    } else if (["k", "d", "u"].includes(pressed)) mark(key, { k: "keep", d: "drop" }[pressed]);
    else return;
    event.preventDefault();
  };
  showMark(figure);
  return figure;
}

function save(choice) {
  const lines = markedKeys(choice).map((key) => `${key}\n`);
  const href = URL.createObjectURL(new Blob(lines, { type: "text/plain" }));
  el("a", { href, download: data.overrides[choice].file }).click();
  unsaved.delete(choice);
  showCounts();
}

function markBar() {
  for (const choice of CHOICES) {
    saveButtons[choice] = el("button", { type: "button", id: `save-${choice}`, onclick: () => save(choice) });
  }
  showCounts();
  window.onbeforeunload = (event) => { if (unsaved.size) event.preventDefault(); };
  const next = CHOICES.every((choice) => data.overrides[choice].isNamed)
    ? "Put the saved files in place of your lists, and run again."
    : ["Put both files beside the pipeline file, add ", el("code", {}, "overrides: {keep: keep.txt, drop: drop.txt}"), ", and run again."];
  return [
    el("section", { id: "marks" }, el("h2", {}, "Your own say"),
      el("p", {}, "Mark any sample with its buttons. On a keyboard, K keeps, D drops, U takes the mark away, and the arrow keys move on. ", next)),
    el("footer", {}, Object.values(saveButtons)),
  ];
}
