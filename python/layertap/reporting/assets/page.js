// Lay out the page's sections, and then draw their charts. Strings always become text nodes, never markup.

const report = JSON.parse(document.getElementById("data").textContent);

function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function sectionOf(title, ...children) {
  return element("section", {}, element("h2", {}, title), ...children);
}

function sentenceOf([before, word, after]) {
  return element("p", { className: "sentence", dir: "auto" }, before, element("mark", {}, word), after);
}

function factsOf(facts) {
  const items = Object.entries(facts).flatMap(([name, value]) => [element("dt", {}, name), element("dd", {}, value)]);
  return element("dl", {}, ...items);
}

// A cell is a string, or a quote of a word in its context.
function tableOf({ title, headers, rows, align, notes }) {
  function rowOf(tag, cells) {
    const nodes = cells.map((cell, column) => {
      const content = typeof cell === "string" ? cell : sentenceOf([cell.before, cell.text, cell.after]);
      return element(tag, { className: align[column] === ">" ? "right" : "" }, content);
    });
    return element("tr", {}, ...nodes);
  }
  const card = element("div", { className: "card table" });
  if (title) card.append(element("h3", {}, title));
  if (rows.length) {
    const table = element("table", {}, rowOf("th", headers), ...rows.map((cells) => rowOf("td", cells)));
    card.append(element("div", { className: "scroll", tabIndex: 0 }, table));
  }
  card.append(...notes.map((note) => element("p", { className: "note" }, note)));
  return card;
}

// Return a sheet's section, and a function that draws its charts once the section is on the page.
function sheetSection(sheet) {
  const cards = sheet.charts.map((chart) => cardOf(chart, sheet));
  const tall = sheet.charts.some(({ kind }) => kind !== "lines");
  const grid = element("div", { className: tall ? "grid tall" : "grid" }, ...cards.map(({ card }) => card));
  const tables = element("div", { className: "tables" }, ...sheet.tables.map(tableOf));
  return {
    section: sectionOf(sheet.title, factsOf(sheet.facts), grid, tables),
    draw: () => Promise.all(cards.map(({ draw }) => draw())),
  };
}

async function showReport() {
  const parts = [...(report.maps.length ? [senseMapSection()] : []), ...report.sheets.map(sheetSection)];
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
