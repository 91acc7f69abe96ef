// Lay out the sections, and then draw their charts.

function sheetSection({ title, subtitle, charts, tables }) {
  const cards = charts.map((chart) => cardOf(chart, { title, subtitle }));
  const tall = charts.some(({ kind }) => kind !== "lines");
  const grid = element("div", { className: tall ? "grid tall" : "grid" }, ...cards.map(({ card }) => card));
  return {
    section: sectionOf(title, subtitle, grid, ...tables.map(tableOf)),
    draw: () => Promise.all(cards.map(({ draw }) => draw())),
  };
}

async function showReport() {
  const parts = [...(report.maps.length ? [senseMapSection()] : []), ...report.sheets.map(sheetSection)];
  const links = parts.map(({ section }, place) => {
    section.id = `section-${place}`;
    return element("a", { href: `#${section.id}` }, section.querySelector("h2").textContent);
  });
  const brand = element("p", { className: "brand" }, "layertap report");
  const facts = element("p", { className: "soft" }, report.facts.join(" · "));
  const heading = element("div", {}, brand, element("h1", {}, report.title), facts);
  document.title = `${report.title} · layertap`;
  document.body.append(
    element("header", {}, heading, element("nav", {}, ...links)),
    element("main", {}, ...parts.map(({ section }) => section)),
  );
  for (const { draw } of parts) await draw();
  document.body.dataset.ready = "true";
}

showReport();
