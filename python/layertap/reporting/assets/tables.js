// Show the tables of output/sheet.py, and the values behind a chart.

const ROWS_AT_A_TIME = 500;
const MAX_STACKED_COLUMNS = 12; // A table with more is a matrix, which is easier to read by scrolling.

// Return the elements of a table's rows and notes.
function tableOf({ headers, rows, align, notes }) {
  function rowOf(tag, cells) {
    const nodes = cells.map((cell, column) => {
      const node = element(tag, { className: align[column] === ">" ? "right" : "left" }, contentOf(cell));
      node.dataset.header = headers[column];
      return node;
    });
    return element("tr", {}, ...nodes);
  }
  function addRows() {
    const shown = body.rows.length;
    body.append(...rows.slice(shown, shown + ROWS_AT_A_TIME).map((cells) => rowOf("td", cells)));
    more.textContent = `Show more (${rows.length - body.rows.length} left)`;
    if (body.rows.length === rows.length) more.remove();
  }
  if (!rows.length) return notes.map(noteOf);
  const body = element("tbody");
  const more = element("button", { className: "link", onclick: addRows });
  const table = element("table", {}, element("thead", {}, rowOf("th", headers)), body);
  const frame = element("div", { className: "scroll", tabIndex: 0 }, table, more);
  addRows();
  if (headers.length <= MAX_STACKED_COLUMNS) widthWatcher.observe(frame);
  return [frame, ...notes.map(noteOf)];
}

// A table that is too wide for its place is stacked: each row wraps, and its cells repeat their headers.
const fittedWidths = new WeakMap();
const widthWatcher = new ResizeObserver((entries) => {
  for (const { target: frame } of entries) {
    if (fittedWidths.get(frame) === document.body.offsetWidth || !frame.offsetWidth) continue;
    fittedWidths.set(frame, document.body.offsetWidth);
    requestAnimationFrame(() => {
      frame.classList.remove("stacked");
      frame.classList.toggle("stacked", frame.scrollWidth > frame.clientWidth);
    });
  }
});

// Return a fold with a chart's values. They are only laid out while it is open. Call `refresh` if they change.
function valuesOf(currentTable) {
  const summary = element("summary", {}, "Values");
  const fold = element("details", { className: "values", ontoggle: refresh }, summary);
  function refresh() {
    fold.querySelectorAll(".scroll").forEach((frame) => widthWatcher.unobserve(frame));
    while (summary.nextSibling) summary.nextSibling.remove();
    if (fold.open) fold.append(...tableOf(currentTable()));
  }
  return { fold, refresh };
}
