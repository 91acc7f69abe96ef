// Lay out a sheet as a section of the page: its facts, its charts under one legend, and its tables.

function factsOf(facts) {
  return element("dl", {}, ...facts.flatMap(([name, value]) => [element("dt", {}, name), element("dd", {}, contentOf(value))]));
}

function chartCard(chart, sheet) {
  const plot = plotElement({ className: `plot ${chart.kind}` });
  const captions = [`${sheet.title}. ${sheet.caption}`, chart.note];
  const save = saveButtons(plot, () => ({ title: chart.title, captions, file: chart.file }));
  const heading = element("div", { className: "heading" }, element("h3", {}, chart.title), save);
  const about = element("div", { className: "about" }, heading, noteOf(chart.note));
  const card = element("div", { className: "card" }, about, plot, valuesOf(() => chart.table).fold);
  return { chart, card, about, plot };
}

function tableCard(table) {
  return element("div", { className: "card table" }, ...(table.title ? [element("h3", {}, table.title)] : []), ...tableOf(table));
}

const gridOf = (panels) => element("div", { className: "grid" }, ...panels.map(({ card }) => card));

// Return a sheet's section, and a function that draws its charts once the section is on the page.
function sheetSection(sheet) {
  const panels = sheet.charts.map((chart) => chartCard(chart, sheet));
  const withSeries = panels.filter(({ chart }) => chart.styles.length);
  const draw = (some) => Promise.all(some.map(({ plot, chart }) => drawChart(plot, chart, legend.shows)));
  const legend = legendOf(sheet.legend, () => draw(withSeries));

  // A legend for one chart goes into that chart's card. One for several stays in view above them.
  let charts;
  if (withSeries.length > 1) {
    const others = panels.filter((panel) => !withSeries.includes(panel));
    charts = [gridOf(others), element("div", { className: "panels" }, legend.node, gridOf(withSeries))];
  } else {
    withSeries[0]?.about.append(legend.node);
    charts = [gridOf(panels)];
  }
  const tables = element("div", { className: "tables" }, ...sheet.tables.map(tableCard));
  return { section: sectionOf(sheet.title, factsOf(sheet.facts), ...charts, tables), draw: () => draw(panels) };
}
