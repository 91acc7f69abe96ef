// Small builders for the page. Strings always become text nodes, never markup.
"use strict";

const report = JSON.parse(document.getElementById("data").textContent);

function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

// A row of buttons, of which one is pressed.
function switchOf(id, label, names, pressed, choose) {
  const buttons = names.map((name, place) => element("button", { onclick: () => choose(press(place)) }, name));
  function press(place) {
    buttons.forEach((button, own) => button.setAttribute("aria-pressed", own === place));
    return place;
  }
  press(pressed);
  return element("div", { id, className: "switch", role: "group", ariaLabel: label }, ...buttons);
}

function tableOf({ title, heads, rows, note }) {
  const row = (tag, cells) => element("tr", {}, ...cells.map((cell) => element(tag, {}, cell)));
  const table = element("table", {}, row("th", heads), ...rows.map((cells) => row("td", cells)));
  const explained = element("p", { className: "note" }, note);
  return element("div", { className: "card scroll" }, element("h3", {}, title), explained, table);
}

function sectionOf(title, subtitle, ...children) {
  return element("section", {}, element("h2", {}, title), element("p", { className: "soft" }, subtitle), ...children);
}
