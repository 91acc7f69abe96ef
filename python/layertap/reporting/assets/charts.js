// Draw the charts of output/sheet.py with Plotly. This script, sense_map.js and page.js are joined in that order.
"use strict";

const GRID = "#edf0f5";
const CONFIG = { displayModeBar: false, responsive: true, showTips: false, typesetMath: false };

// Plotly reads some HTML tags in its labels, so users' text must be escaped.
const escaped = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const colourOf = (index) => report.palette[index % report.palette.length];
const indicesOf = (values) => values.map((_, index) => index);

function layoutOf(overrides) {
  const font = { family: getComputedStyle(document.body).fontFamily, size: 12, color: "#5b6575" };
  const legend = { orientation: "h", x: 0, y: 1, yanchor: "bottom", itemdoubleclick: false };
  return { font, legend, margin: { l: 8, r: 8, t: 8, b: 8 }, ...overrides };
}

const titleOf = (label) => ({ text: escaped(label), standoff: 6 });

function axisOf(label, ticks) {
  const step = Math.ceil(ticks.length / 14);
  const tickvals = indicesOf(ticks).filter((index) => index % step === 0);
  const ticktext = tickvals.map((index) => escaped(ticks[index].slice(-30)));
  const look = { automargin: true, fixedrange: true, showgrid: false, zeroline: false, ticklabeloverflow: "allow" };
  return { title: titleOf(label), tickvals, ticktext, range: [-0.5, ticks.length - 0.5], ...look };
}

// Each of the next three functions returns Plotly's traces and layout for one kind of chart.
function drawLines(chart) {
  const x = indicesOf(chart.ticks);
  const traces = chart.lines.flatMap((series, index) => {
    const color = colourOf(series.colour ?? index);
    const line = { color, width: 2, dash: series.dashed ? "dot" : "solid" };
    const mode = x.length < 40 ? "lines+markers" : "lines";
    const trace = { x, y: series.values, name: escaped(series.name), mode, line, marker: { size: 5 }, legendgroup: index };
    if (!series.intervals.length) return [trace];
    const edge = (side) => series.intervals.map((interval) => interval[side]);
    const outline = { x: [...x, ...[...x].reverse()], y: [...edge(0), ...edge(1).reverse()] };
    const look = { fill: "toself", fillcolor: `${color}26`, mode: "lines", line: { color: `${color}26`, width: 1 } };
    return [{ ...outline, ...look, legendgroup: index, showlegend: false, hoverinfo: "skip" }, trace];
  });
  for (const [name, level] of Object.entries(chart.levels)) {
    const line = { color: "#8892a0", width: 1, dash: "dash" };
    traces.push({ x: [-0.3, x.length - 0.7], y: [level, level], name: escaped(name), mode: "lines", line, hoverinfo: "skip" });
  }
  const yaxis = { automargin: true, fixedrange: true, gridcolor: GRID, zerolinecolor: "#d5dae2", hoverformat: ".4f" };
  yaxis.title = titleOf(chart.y_label);
  const values = traces.flatMap(({ y }) => y).filter((value) => value !== null);
  const [low, high] = [Math.min(...values), Math.max(...values)];
  if (high - low < 0.002) yaxis.range = [low - 0.01, high + 0.01]; // Otherwise rounding error would fill the chart.
  return [traces, { xaxis: axisOf(chart.x_label, chart.ticks), yaxis, showlegend: true, hovermode: "x unified" }];
}

function drawHeatmap(chart) {
  const [zmin, zmax] = chart.limits ?? [];
  const colorbar = { thickness: 10, outlinewidth: 0 };
  const trace = { type: "heatmap", z: chart.values, zmin, zmax, colorscale: zmin < 0 ? "RdBu" : "Viridis", colorbar };
  if (chart.x_ticks.length * chart.y_ticks.length <= 20000) {
    trace.text = chart.y_ticks.map((y) => chart.x_ticks.map((x) => `${escaped(y)}, ${escaped(x)}`));
  }
  trace.hovertemplate = `${trace.text ? "%{text}: " : ""}%{z:.3f}<extra></extra>`;
  return [[trace], { xaxis: axisOf(chart.x_label, chart.x_ticks), yaxis: axisOf(chart.y_label, chart.y_ticks) }];
}

function drawScatter({ points, groups, names, colours, ranges, x_label, y_label }) {
  const size = points.length > 300 ? 7 : 12;
  const traces = names.map((name, group) => {
    const dots = indicesOf(points).filter((dot) => groups[dot] === group);
    const [x, y] = [0, 1].map((side) => dots.map((dot) => points[dot][side]));
    const marker = { color: colourOf(colours?.[group] ?? group), size, opacity: 0.85, line: { color: "#fff", width: 1 } };
    return { x, y, customdata: dots, name: escaped(name), mode: "markers", marker, hoverinfo: "none" };
  });
  const [xaxis, yaxis] = [x_label, y_label].map((label, side) => {
    return { title: titleOf(label), range: ranges?.[side], gridcolor: GRID, zerolinecolor: GRID, automargin: true };
  });
  return [traces, { xaxis, yaxis: { ...yaxis, scaleanchor: "x" }, showlegend: true, hovermode: "closest" }];
}

// Return buttons that download a plot as it looks now. `describe` returns its title and its caption.
function saveButtons(plot, describe) {
  function save(format) {
    const [name, details] = describe();
    const lines = details.match(/\S.{0,109}(?=\s|$)|\S{110}/gu) ?? [];
    const text = [escaped(name), ...lines.map((line) => `<span style="font-size:12px">${escaped(line)}</span>`)].join("<br>");
    const [top, font] = [56 + 21 * lines.length, { color: "#1c2330", size: 16 }];
    const size = { width: 860, height: 440 + top, scale: format === "png" ? 2 : 1 };
    const title = { text, font, x: 0.02, y: 1 - 28 / size.height, yanchor: "top" };
    const legend = { orientation: "v", x: 1.02, y: 1, yanchor: "top" };
    const layout = { ...structuredClone(plot.layout), title, legend, margin: { l: 70, r: 20, t: top, b: 55 } };
    const data = plot.data.filter(({ visible }) => visible !== "legendonly");
    const filename = name.toLowerCase().replace(/[^\p{L}\p{N}]+/gu, "-");
    return Plotly.downloadImage({ data, layout }, { format, filename, ...size });
  }
  const button = (format) =>
    element("button", { title: "Save this figure", onclick: () => save(format) }, format.toUpperCase());
  return element("span", { className: "save" }, button("png"), button("svg"));
}

// Return the chart's card, and a function that draws the chart once the card is on the page.
function cardOf(chart, sheet) {
  const plot = element("div", { className: "plot" });
  const save = saveButtons(plot, () => [chart.title, `${sheet.title}. ${sheet.caption}`]);
  const heading = element("div", { className: "heading" }, element("h3", {}, chart.title), save);
  const card = element("div", { className: "card" }, heading, element("p", { className: "note" }, chart.note), plot);
  function draw() {
    const [traces, layout] = { lines: drawLines, heatmap: drawHeatmap, scatter: drawScatter }[chart.kind](chart);
    return Plotly.newPlot(plot, traces, layoutOf(layout), CONFIG);
  }
  return { card, draw };
}
