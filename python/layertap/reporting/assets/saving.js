// Save a plot as a figure that can be read without the page.

// Return buttons that download a plot as it looks now. `describe` returns its `title`, its `file` and some `captions`.
function saveButtons(plot, describe) {
  function save(format) {
    const { title, captions, file } = describe();
    const small = (line) => `<span style="font-size:12px">${line}</span>`;
    const lines = [...linesOf(title, 90), ...captions.flatMap((caption) => linesOf(caption, 120)).map(small)];
    const top = 36 + 21 * lines.length;
    const size = { width: 860, height: 440 + top, scale: format === "png" ? 2 : 1 };
    const heading = { text: lines.join("<br>"), font: { color: "#1c2330", size: 16 }, x: 0.02, y: 1 - 28 / size.height, yanchor: "top" };
    const data = plot.data.filter(({ visible }) => visible !== false);
    const legend = { showlegend: data.some(({ name }) => name), legend: { x: 1.02, y: 1, yanchor: "top" } };
    const layout = { ...structuredClone(plot.layout), title: heading, ...legend, margin: { l: 70, r: 20, t: top, b: 55 } };
    return Plotly.downloadImage({ data, layout }, { format, filename: file, ...size });
  }
  const button = (format) => element("button", { title: "Save this figure", onclick: () => save(format) }, format.toUpperCase());
  return element("span", { className: "save" }, button("png"), button("svg"));
}
