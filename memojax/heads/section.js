function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

function drawCurve(figure, [label, distance, curve, errors, fit]) {
  const lags = figure.dataset.lags.split(" ");
  const error = (index) => errors?.[index] ?? 0;
  const values = [...curve.flatMap((value, index) => [value - error(index), value + error(index)]), ...(fit ?? [])];
  const [least, most] = [Math.min(...values), Math.max(...values)];
  const x = (index) => 70 + (315 * index) / (lags.length - 1);
  const y = (value) => 190 - (175 * (value - least)) / (most - least || 1);
  const text = (x, y, anchor, content) => shape("text", { x, y, "text-anchor": anchor }, content);
  const plot = shape("svg", { viewBox: "0 0 400 240", role: "img", "aria-label": `The lag curve of ${label}` },
    shape("line", { x1: 58, x2: 395, y1: 200, y2: 200 }),
    shape("line", { x1: 58, x2: 58, y1: 10, y2: 200 }),
    ...[least, most].map((value) => text(54, y(value) + 4, "end", value.toPrecision(3))),
    ...lags.map((lag, index) => text(x(index), 216, "middle", lag)),
    text(228, 234, "middle", "Lag"),
    ...(fit ? [shape("polyline", { points: fit.map((value, index) => `${x(index)},${y(value)}`).join(" ") })] : []),
    ...curve.flatMap((value, index) => [
      shape("line", { x1: x(index), x2: x(index), y1: y(value - error(index)), y2: y(value + error(index)) }),
      shape("circle", { cx: x(index), cy: y(value), r: 3.5 }, shape("title", {}, String(value))),
    ]));
  const dots = `The dots are the scores of ${label} less their mean${errors ? ", with standard errors" : ""}.`;
  const line = fit ? `The line is CMR's fit, at a distance of ${distance.toFixed(3)}.` : "The curve is flat, so it has no fit.";
  figure.replaceChildren(element("b", {}, label), element("div", {}, plot), element("figcaption", {}, `${dots} ${line}`));
}

cells.head = {
  key: ([label]) => label,
  draw(head, _, listing) {
    const figure = document.getElementById(`${listing.id}-curve`);
    if (!figure.hasChildNodes()) drawCurve(figure, head);
    const onclick = () => {
      drawCurve(figure, head);
      figure.scrollIntoView({ block: "nearest" });
    };
    return element("button", { type: "button", onclick }, head[0]);
  },
};
