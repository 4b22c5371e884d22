// The sections of the page.
const SHOWN = 6;
const BARS = 50;

function card(index, tone, { score, reason } = {}) {
  const found = data.cards[index];
  const image = data.images[found.image];
  return markable(found, el(`figure.${tone}`, {},
    image && el("img", { src: `data:image/jpeg;base64,${image}`, alt: found.key }),
    el("figcaption", {},
      el("div", {}, el("b.key", {}, found.key), score && el("span.score", {}, score)),
      found.text && el("p.text", { title: found.text }, found.text),
      reason && found.reason && el("p.reason", { title: found.reason }, found.reason))));
}

// Whatever is cut short says so.
function cards(shown, count) {
  const more = count - shown.length;
  return [el("div.cards", {}, shown), more > 0 && el("p.more.note", {}, `and ${number(more)} more`)];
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
      el("p.note", {}, `embedding-assets report on ${counted(data.shards, "shard")}`,
        data.date && `, ${data.date}`)),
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

// A gate's stops lie between whole numbers, and are shown as the nearest that passes.
const stopText = (slider, index) => String(slider.stops[index] + slider.shift);

function histogram(slider) {
  const last = slider.stops.length - 1;
  const above = (index) => (index <= 0 ? slider.scored : index >= last ? 0 : slider.above[index]);
  const width = Math.ceil(last / BARS) || 1;
  const edges = slider.stops.map((_, index) => index)
    .filter((index) => index === 0 || index === last || (index - slider.start) % width === 0);
  const spans = edges.slice(1).map((end, index) => [edges[index], end]);
  const tallest = Math.max(...spans.map(([from, to]) => above(from) - above(to)));
  const [upper, lower] = slider.keepsAbove ? ["kept", "filtered"] : ["filtered", "kept"];
  const at = (index) => `left: ${(100 * index) / (last || 1)}%`;
  const plot = el("div.plot", {});
  const first = slider.choices[slider.chosen];

  function draw(choice) {
    const bars = spans.map(([from, to]) => {
      const count = above(from) - above(to);
      const over = Math.min(Math.max(slider.scored - choice.below - above(to), 0), count);
      const height = count ? Math.max(2, (100 * count) / tallest) : 0;
      const title = `${stopText(slider, from)} to ${stopText(slider, to)}: ${number(count)}`;
      return el("div.bar", { title, style: `flex-grow: ${to - from}; height: ${height}%` },
        el(`i.${upper}`, { style: `flex: ${over}` }), el(`i.${lower}`, { style: `flex: ${count - over}` }));
    });
    const shift = `transform: translateX(-${(100 * first.at) / (last || 1)}%)`;
    const label = el("span", { style: shift }, `this run: ${slider.option} ${first.value}`);
    const marks = [
      slider.hasCut && el("div.mark", { style: at(first.at) }, label),
      slider.movable && el("div.mark.chosen", { style: at(choice.at) }),
    ];
    plot.replaceChildren(...bars, ...marks.filter(Boolean));
  }
  draw(first);
  return { plot, draw };
}

const axis = (low, middle, high) => el("div.axis.note", {}, el("span", {}, low), middle, el("span", {}, high));

function side(slider, examples, isAbove, count, asRun) {
  const passes = isAbove === slider.keepsAbove;
  const tone = passes ? "kept" : "filtered";
  const step = slider.stops[1] - slider.stops[0] || 1;
  const digits = slider.shift ? 0 : Math.max(3, 1 - Math.floor(Math.log10(step)));
  const outcome = `${asRun ? "" : "would be "}${passes ? "kept" : "dropped"}`;
  return el(`div.side.${tone}`, {},
    el("h3", {}, `${isAbove ? "Above" : "Below"}: ${number(count)} ${outcome}`),
    cards(examples.map((example) => card(example.card, tone, { score: example.score.toFixed(digits) })), count));
}

function explorer(filter) {
  const { slider } = filter;
  const { choices, option } = slider;
  const { plot, draw } = histogram(slider);
  const scores = (title) =>
    axis(stopText(slider, 0), el("span", {}, title), stopText(slider, slider.stops.length - 1));
  if (!slider.movable) return [plot, scores("cosine of each dropped sample with its original")];
  const input = el("input", { type: "range", min: 0, max: choices.length - 1, step: 1 });
  input.ariaLabel = `${option} of ${filter.name}`;
  const verdict = el("p.verdict", { ariaLive: "polite" });
  const line = el("code.line", {});
  const sides = el("div.sides", {});
  const reset = el("button", { type: "button", onclick: () => show(slider.chosen) }, "reset");

  function show(index) {
    const { value, kept, below } = choices[index];
    const asRun = slider.hasCut && index === slider.chosen;
    input.value = index;
    input.ariaValueText = value;
    reset.disabled = index === slider.chosen;
    verdict.replaceChildren(
      `A ${{ min: "minimum", min_side: "minimum", max: "maximum" }[option] ?? option} of `,
      el("b.threshold", {}, value), slider.exact ? " keeps " : " keeps at most ",
      el("b.count", {}, number(kept)),
      ` of ${number(filter.reached)} (${share(kept, filter.reached)}).`);
    line.textContent = slider.line.join(value);
    const lower = slider.examples.filter((example) => example.rank < below);
    sides.replaceChildren(
      side(slider, lower.slice(-SHOWN).reverse(), false, below, asRun),
      side(slider, slider.examples.slice(lower.length, lower.length + SHOWN), true, slider.scored - below, asRun));
    draw(choices[index]);
  }
  input.oninput = () => show(input.valueAsNumber);
  show(slider.chosen);
  const notes = [
    slider.exact ? "The count is exact." : "The count leaves out this filter's other limit, so it is an upper bound.",
    option === "fraction" && "Of equal scores, the first keys are kept.",
    !filter.last && "Later filters may drop more.",
    slider.examples.length < slider.scored
      ? `Shown are the nearest to the threshold of the ${number(slider.examples.length)} samples in this file.`
      : "Shown are the samples nearest to the threshold.",
  ];
  return [
    verdict, el("p.note", {}, "In the pipeline file: ", line), plot, option === "fraction" && scores("score"),
    input, axis(choices[0].value, reset, choices.at(-1).value), sides,
    el("p.note", {}, notes.filter(Boolean).join(" ")),
  ];
}

const reasons = (indexes, tone) => indexes.map((index) => card(index, tone, { reason: true }));

function groups(filter) {
  if (!filter.groupCount) return [];
  const all = counted(filter.groupCount, "group");
  const [what, first] = filter.kind === "diverse" ? ["similar samples", "picked"] : ["copies", "original"];
  const some = filter.groups.length < filter.groupCount;
  return [
    el("p", {}, some ? `The largest ${filter.groups.length} of ${all}.` : `${all} of ${what}.`),
    el("div.groups", {}, filter.groups.map((group) => el("div.group", {},
      el("h3", {}, `1 kept, ${number(group.count)} dropped`),
      cards([card(group.kept, "kept", { score: first }), ...reasons(group.copies, "filtered")], group.count + 1)))),
  ];
}

function filterSection(filter) {
  const options = Object.entries(filter.options).map(([name, value]) =>
    el("code", {}, `${name}: ${typeof value === "string" ? value : JSON.stringify(value)}`));
  const dropped = { where: "dropped", diverse: "dropped", overrides: "dropped by your list", exclude: "excluded, whose images and texts are not shown" }[filter.kind]
    ?? "dropped for another limit, or for having no score";
  return el("section", { id: `filter-${filter.name}` },
    el("h2", {}, filter.name),
    el("p.note", {}, `In this run it dropped ${number(filter.dropped)} of the ${counted(filter.reached, "sample")} that reached it.`),
    el("div.options", {}, filter.kind !== filter.name && el("code", {}, `kind: ${filter.kind}`), options),
    filter.slider && explorer(filter), groups(filter), clusters(filter.name),
    filter.otherCount > 0 && el("div.others.filtered", {},
      el("h3", {}, `${number(filter.otherCount)} ${dropped}`),
      cards(reasons(filter.others, "filtered"), filter.otherCount)));
}

function splitCopies() {
  const found = data.splitCopies;
  if (!found) return "";
  const more = found.count - found.pairs.length;
  return el("section", { id: "splits" },
    el("h2", {}, "Copies across splits"),
    el(found.count ? "p.warning" : "p", {}, found.text),
    el("div.groups", {}, found.pairs.map((pair) => el("div.group", {},
      el("h3", {}, pair.cosine === null ? "exact copy" : `cosine ${pair.cosine.toFixed(3)}`),
      cards(pair.cards.map((index, side) => card(index, "kept", { score: pair.splits[side] })), 2)))),
    more > 0 && el("p.more.note", {}, `and ${number(more)} more`));
}

function failures() {
  const more = data.failureCount - data.failures.length;
  return data.failures.length > 0 && el("section", { id: "failures" },
    el("h2", {}, "Failed, or unusable as given"),
    data.failures.map((found) => el(`div.${found.status}`, {},
      el("h3", {}, `${found.code}: ${number(found.count)} ${found.status}`),
      cards(reasons(found.cards, found.status), found.count))),
    more > 0 && el("p.more.note", {}, `and ${counted(more, "more reason")}, which the funnel lists`));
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
  funnel(), data.filters.map(filterSection), splitCopies(), failures(), columns(), markBar()));
