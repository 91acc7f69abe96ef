// Draw the charts of output/sheet.py with Plotly, from what page.py has worked out for them.

const GRID = "#edf0f5";
const CONFIG = { displayModeBar: false, responsive: true, showTips: false, typesetMath: false };
const MAX_LINES_IN_A_TIP = 8;
const DOT_REACH = 14; // How many pixels from a dot's edge the pointer still finds it.

// Plotly reads some HTML tags in its labels, so users' text must be escaped.
const escaped = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const columnOf = (rows, index) => rows.map((row) => row[index]);

// Break a text into escaped lines of up to `length` characters.
const linesOf = (text, length) => (text.match(new RegExp(`\\S.{0,${length - 1}}(?=\\s|$)|\\S{${length}}`, "gu")) ?? []).map(escaped);
const wrapped = (text) => linesOf(text, 36).join("<br>");

// Return an element for Plotly to draw in. Plotly would take a swipe for a drag, so it gets no touches. The browser then
// scrolls the page, and still reports a tap as a click.
function plotElement(properties) {
  const plot = element("div", properties);
  plot.addEventListener("touchstart", (event) => event.stopPropagation(), { capture: true, passive: true });
  return plot;
}

// Draw a chart, or draw it again. `shows` says whether the legend shows a style.
function drawChart(plot, chart, shows, config = {}) {
  const [traces, layout] = { lines: lineFigure, heatmap: heatmapFigure, scatter: scatterFigure }[chart.kind](chart, shows);
  const font = { family: getComputedStyle(document.body).fontFamily, size: 12, color: "#5b6575" };
  const hoverlabel = { bgcolor: "#1c2330", bordercolor: "#1c2330", font: { ...font, color: "#fff" }, align: "left" };
  const look = { font, hoverlabel, hovermode: "closest", showlegend: false, margin: { l: 8, r: 8, t: 8, b: 8 } };
  return Plotly.react(plot, traces, { ...look, ...layout }, { ...CONFIG, ...config });
}

const titleOf = (label) => ({ text: wrapped(label), standoff: 6 });

function axisOf(label, { labels, limits }) {
  const ticks = { tickvals: columnOf(labels, 0), ticktext: columnOf(labels, 1).map(escaped), ticklabeloverflow: "allow" };
  return { title: titleOf(label), range: [...limits], automargin: true, fixedrange: true, showgrid: false, zeroline: false, ...ticks };
}

// Each of the next three functions returns Plotly's traces and layout for one kind of chart.
function lineFigure(chart, shows) {
  function lookOf(style) {
    const line = { color: style.colour, width: lineWidthOf(style), dash: dashesOf(style, lineWidthOf(style)) || "solid" };
    return { name: wrapped(style.name), visible: shows(style), line };
  }
  const lines = chart.lines.flatMap(({ path, bands }, index) => {
    const style = chart.styles[index];
    const trace = { x: columnOf(path, 0), y: columnOf(path, 1), mode: path.length < 40 ? "lines+markers" : "lines" };
    const tips = { text: trace.x.map((position) => lineTip(chart, index, position, shows)), hoverinfo: "text" };
    const marker = { size: 6, symbol: style.marker };
    return [...bands.map((band) => bandTrace(band, style, shows)), { ...trace, ...tips, marker, ...lookOf(style) }];
  });
  const levels = chart.levels.map((level, index) => {
    const style = chart.styles[chart.lines.length + index];
    return { x: chart.x_axis.limits, y: [level, level], mode: "lines", hoverinfo: "skip", ...lookOf(style) };
  });
  const yaxis = { title: titleOf(chart.y_label), range: [...chart.y_limits], automargin: true, fixedrange: true, gridcolor: GRID, zeroline: false };
  return [[...lines, ...levels], { xaxis: axisOf(chart.x_label, chart.x_axis), yaxis, dragmode: false, hoverdistance: 60 }];
}

function heatmapFigure(chart) {
  const [zmin, zmax] = chart.limits ?? [];
  const colours = { zmin, zmax, colorscale: zmin < 0 ? "RdBu" : "Viridis", colorbar: { thickness: 10, outlinewidth: 0 } };
  const [xs, ys] = [[chart.x_label, chart.x_ticks], [chart.y_label, chart.y_ticks]].map(([label, ticks]) =>
    ticks.map((tick) => escaped(`${label}: ${tick}`)),
  );
  const tips = { text: ys.map((y) => xs.map((x) => `${y}<br>${x}`)), hovertemplate: "%{text}<br><b>%{z:.3f}</b><extra></extra>" };
  const layout = { xaxis: axisOf(chart.x_label, chart.x_axis), yaxis: axisOf(chart.y_label, chart.y_axis), dragmode: false };
  return [[{ type: "heatmap", z: chart.values, hoverongaps: false, ...colours, ...tips }], layout];
}

function scatterFigure({ points, groups, styles, ranges, x_label, y_label, can_zoom }, shows) {
  const size = points.length > 300 ? 7 : 11;
  const traces = styles.map((style, group) => {
    const dots = indicesOf(points).filter((dot) => groups[dot] === group);
    const [x, y] = [0, 1].map((side) => dots.map((dot) => points[dot][side]));
    const marker = { color: style.colour, symbol: style.marker, size, opacity: 0.9, line: { color: "#fff", width: 1 } };
    return { x, y, customdata: dots, name: wrapped(style.name), visible: shows(style), mode: "markers", marker, hoverinfo: "none" };
  });
  const [xaxis, yaxis] = [x_label, y_label].map((label, side) => {
    const range = ranges ? [...ranges[side]] : undefined; // Plotly changes it in place.
    return { title: titleOf(label), range, gridcolor: GRID, zerolinecolor: GRID, automargin: true };
  });
  return [traces, { xaxis, yaxis: { ...yaxis, scaleanchor: "x" }, dragmode: can_zoom === false ? false : "zoom", hoverdistance: DOT_REACH }];
}

function bandTrace(band, style, shows) {
  const back = [...band].reverse();
  const outline = { x: columnOf([...band, ...back], 0), y: [...columnOf(band, 1), ...columnOf(back, 2)] };
  const line = band.length > 1 ? { width: 0 } : { color: style.colour, width: 1.5 }; // A single interval is a bar.
  const look = { fill: "toself", fillcolor: `${style.colour}26`, mode: "lines", line };
  return { ...outline, ...look, visible: shows(style), showlegend: false, hoverinfo: "skip" };
}

// A point's tip quotes its row of the chart's table, less the intervals: every line's value if there are few, and otherwise its own.
function lineTip({ x_label, x_axis, styles, table }, own, position, shows) {
  const [tick, ...cells] = table.rows[x_axis.positions.indexOf(position)];
  const shown = cells.length > MAX_LINES_IN_A_TIP ? [own] : indicesOf(cells).filter((line) => cells[line] && shows(styles[line]));
  const entries = shown.map((line) => {
    const entry = wrapped(`${styles[line].name}: ${cells[line].split(" ")[0]}`);
    return line === own ? `<b>${entry}</b>` : entry;
  });
  return [escaped(`${x_label}: ${tick}`), ...entries].join("<br>");
}
