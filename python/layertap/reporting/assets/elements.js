// Build the page's elements. Strings always become text nodes, never markup. page.py joins the scripts, this one first.
"use strict";

const report = JSON.parse(document.getElementById("data").textContent);

const indicesOf = (values) => values.map((_, index) => index);

function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

const noteOf = (text) => element("p", { className: "note" }, text);

function sectionOf(title, ...children) {
  return element("section", {}, element("h2", {}, title), ...children);
}

function sentenceOf([before, word, after]) {
  return element("p", { className: "sentence", dir: "auto" }, before, element("mark", {}, word), after);
}

// A cell or a fact is a string, or a quote of a word in its context.
const contentOf = (cell) => (typeof cell === "string" ? cell : sentenceOf([cell.before, cell.text, cell.after]));
