// The map of a `clusters` filter, and a contact sheet for each cluster.
const clusterColour = (cluster) => `hsl(${(cluster * 137.5) % 360} 60% ${42 + 14 * (cluster % 2)}%)`;

function clusterMap(name, found) {
  const at = (x, y) => `left: ${3 + 94 * x}%; top: ${4 + 92 * y}%`;
  const dots = found.points.map(([x, y, cluster, index]) =>
    el("i", { style: `${at(x, y)}; background: ${clusterColour(cluster)}`, title: data.cards[index]?.key ?? `cluster ${cluster}` }));
  const labels = found.sheets.map(({ cluster }) => {
    const own = found.points.filter((point) => point[2] === cluster);
    const middle = (axis) => own.map((point) => point[axis]).sort((a, b) => a - b)[own.length >> 1];
    const style = `${at(middle(0), middle(1))}; border-color: ${clusterColour(cluster)}`;
    return el("a", { href: `#${name}-${cluster}`, style, ariaLabel: `cluster ${cluster}` }, String(cluster));
  });
  return el("div.map", {}, dots, labels);
}

function clusters(name) {
  const found = data.clusters[name];
  if (!found) return [];
  const hidden = found.count - found.sheets.length;
  return [
    clusterMap(name, found),
    el("p.note", {}, `The map shows ${number(found.points.length)} of ${counted(found.samples, "sample")}, along the two directions in which they differ most. A number leads to its cluster.`),
    ...found.sheets.map((sheet) => el("div.sheet", { id: `${name}-${sheet.cluster}` },
      el("h3", {}, el("i", { style: `background: ${clusterColour(sheet.cluster)}` }), `Cluster ${sheet.cluster}: ${counted(sheet.count, "sample")}`),
      cards(sheet.cards.map((index) => card(index, data.cards[index].status, { score: data.cards[index].status })), sheet.count))),
    hidden > 0 && el("p.more.note", {}, `and ${counted(hidden, "smaller cluster")}`),
  ];
}
