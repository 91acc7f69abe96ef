// Lay out the page's sections, and then draw their charts.

async function showReport() {
  const parts = [...(report.senses ? [senseMapSection(report.senses)] : []), ...report.sheets.map(sheetSection)];
  const links = parts.map(({ section }, index) => {
    section.id = `section-${index}`;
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
