// The sense map: one dot for each occurrence, under a layer slider and two switches.

// A row of buttons, of which one is pressed. `choose` is called with the index of the one that is clicked.
function switchOf(id, label, names, pressed, choose) {
  const buttons = names.map((name, index) => element("button", { onclick: () => choose(press(index)) }, name));
  function press(chosen) {
    buttons.forEach((button, index) => button.setAttribute("aria-pressed", index === chosen));
    return chosen;
  }
  press(pressed);
  return element("div", { id, className: "switch", role: "group", ariaLabel: label }, ...buttons);
}

function shortened([before, word, after], length = 55) {
  const [left, right] = [[...before], [...after]];
  const lead = left.length > length ? `…${left.slice(-length).join("")}` : before;
  return [lead, word, right.length > length ? `${right.slice(0, length).join("")}…` : after];
}

function meterOf(label, cosine) {
  const bar = element("div");
  bar.style.width = `${Math.max(0, cosine ?? 0) * 100}%`;
  const value = element("b", {}, cosine === null ? "n/a" : cosine.toFixed(2).replace("-0.00", "0.00"));
  return element("div", { className: "meter" }, label, value, element("div", { className: "track" }, bar));
}

function legendOf(map, choose) {
  return map.colours.map(({ name, count, typical, palette_index }, group) => {
    const properties = { title: "Show these alone. With Shift, hide them", onclick: (event) => choose(group, event) };
    properties.onkeydown = (event) => event.key !== "Enter" || choose(group, event); // Firefox's click would lose Shift.
    const heading = element("button", properties, element("b", {}, name), element("span", { className: "soft" }, ` · ${count}`));
    const sentences = typical.map((dot) => sentenceOf(shortened(map.contexts[dot])));
    const entry = element("div", { className: "colour" }, heading, ...sentences);
    entry.style.borderColor = colourOf(palette_index);
    return entry;
  });
}

// One scale serves every layer and transform, so that a tight cloud looks tight.
function rangesOf(map) {
  const points = map.frames.flat().flatMap((frame) => frame.points);
  return [0, 1].map((side) => {
    const [low, high] = [Math.min, Math.max].map((pick) => points.reduce((extreme, point) => pick(extreme, point[side]), 0));
    const margin = 0.06 * (high - low) || 0.1;
    return [low - margin, high + margin];
  });
}

const AXES = { x_label: "first principal component", y_label: "second principal component" };
const ARROWS = { ArrowRight: 1, ArrowDown: 1, ArrowLeft: -1, ArrowUp: -1 };

function senseMapSection() {
  const state = { word: 0, layer: report.layers.length - 1, contextual: 1, variant: 0 };
  const ariaLabel = "The sense map. Use the arrow keys to read its sentences";
  const plot = element("div", { id: "map", tabIndex: 0, role: "application", ariaLabel });
  const tip = element("div", { id: "tip", role: "tooltip", hidden: true });
  const live = element("div", { ariaLive: "polite" }, tip);
  const [colours, meters] = ["colours", "meters"].map((id) => element("div", { id }));
  const caption = element("p", { className: "note" });
  const layerName = element("output");

  function draw() {
    const map = report.maps[state.word];
    const frame = map.frames[state.variant][state.layer];
    const points = state.contextual ? frame.points : frame.points.map(() => [0, 0]);
    const [names, paletteIndices] = ["name", "palette_index"].map((key) => map.colours.map((colour) => colour[key]));
    const ranges = structuredClone(state.zoom) ?? rangesOf(map);
    const [traces, layout] = drawScatter({ points, groups: map.groups, names, colours: paletteIndices, ranges, ...AXES });
    traces.forEach((trace, group) => (trace.visible = state.hidden.has(group) ? "legendonly" : true));
    colours.querySelectorAll("button").forEach((button, group) => (button.ariaPressed = !state.hidden.has(group)));

    const sampled = map.count > points.length ? `A sample of ${points.length} from ${map.count} occurrences. ` : "";
    const explained = frame.explained === null ? "" : `The plane holds ${Math.round(100 * frame.explained)}% of the variance. `;
    const single = "A static vector, here the mean of all occurrences, is the same in every sentence. ";
    caption.textContent = sampled + (state.contextual ? explained : single) + report.colours_note;
    layerName.textContent = slider.ariaValueText = `Layer ${report.layers[state.layer]}`;
    tip.hidden = true;
    const rows = state.contextual ? "rows" : "contextual rows";
    meters.replaceChildren(
      meterOf(`Cosine between two of “${map.word}”`, state.contextual ? frame.cosine : 1),
      meterOf(`Cosine between any two ${rows}`, report.anisotropy[state.variant][state.layer]),
    );
    return Plotly.react(plot, traces, layoutOf(layout), { ...CONFIG, doubleClick: false });
  }

  function showWord(word) {
    colours.replaceChildren(...legendOf(report.maps[word], chooseColour));
    return draw(Object.assign(state, { word, hidden: new Set(), dot: -1, zoom: null }));
  }

  // Show one colour alone, or all of them again if it was alone. With Shift, hide or show only that one.
  function chooseColour(group, { shiftKey }) {
    const others = indicesOf(report.maps[state.word].colours).filter((other) => other !== group);
    const isAlone = !state.hidden.has(group) && state.hidden.size === others.length;
    if (!shiftKey) state.hidden = new Set(isAlone ? [] : others);
    else if (!state.hidden.delete(group)) state.hidden.add(group);
    draw();
    return false; // Otherwise Plotly, or the button, would handle the event too.
  }

  function showTip(dot) {
    const { contexts, groups, colours } = report.maps[state.word];
    const shared = `All ${contexts.length} occurrences share this point.`;
    const label = element("p", { className: "note" }, state.contextual ? colours[groups[dot]].name : shared);
    tip.replaceChildren(sentenceOf(contexts[(state.dot = dot)]), label);
    Object.assign(tip, { hidden: false }).style.left = 0;
    const drawn = [...plot.querySelectorAll(".scatterlayer .point")].find((point) => point.__data__.data === dot);
    const [frame, box] = [plot, drawn ?? plot].map((node) => node.getBoundingClientRect()); // The dot may be outside the zoom.
    const [x, y] = [box.x + box.width / 2 - frame.x, box.y - frame.y];
    tip.style.left = `${Math.max(4, Math.min(x - tip.offsetWidth / 2, plot.offsetWidth - tip.offsetWidth))}px`;
    tip.style.top = `${y > tip.offsetHeight + 12 ? y - tip.offsetHeight - 6 : y + 26}px`;
  }

  plot.onpointerover = ({ pointerType }) => (state.pointer = pointerType);
  plot.onblur = () => (tip.hidden = true);
  plot.onkeydown = (event) => {
    const { groups } = report.maps[state.word];
    const [dots, step] = [indicesOf(groups).filter((dot) => !state.hidden.has(groups[dot])), ARROWS[event.key]];
    if (event.key === "Escape") tip.hidden = true;
    if (!step || !dots.length) return;
    event.preventDefault();
    showTip(step > 0 ? (dots.find((dot) => dot > state.dot) ?? dots[0]) : (dots.findLast((dot) => dot < state.dot) ?? dots.at(-1)));
  };

  function describe() {
    const kind = state.contextual ? [] : ["as one static vector"];
    const name = [report.maps[state.word].word, layerName.textContent, report.variants[state.variant], ...kind];
    return [name.join(", "), `${report.facts[0]}. ${caption.textContent}`];
  }

  const set = (key) => (value) => draw(Object.assign(state, { [key]: value }));
  const slider = element("input", { id: "layer", type: "range", min: 0, max: state.layer, ariaLabel: "Layer" });
  Object.assign(slider, { value: state.layer, oninput: () => set("layer")(slider.valueAsNumber) });
  const controls = element(
    "div",
    { className: "controls" },
    switchOf("word", "Word", report.maps.map(({ word }) => word), state.word, showWord),
    element("label", { className: "slider" }, layerName, slider),
    switchOf("context", "Kind of vector", ["static", "contextual"], state.contextual, set("contextual")),
    switchOf("variant", "Transform", report.variants, state.variant, set("variant")),
    saveButtons(plot, describe),
  );
  const canvas = element("div", { className: "canvas" }, plot, live);
  const stage = element("div", { className: "stage" }, canvas, element("aside", {}, colours, meters, caption));
  const subtitle = "One dot for each occurrence, on the plane where they differ most. Point at a dot to read its sentence.";
  return {
    section: sectionOf("Word senses", element("p", { className: "soft" }, subtitle), element("div", { className: "card" }, controls, stage)),
    async draw() {
      await showWord(0);
      for (const event of ["plotly_hover", "plotly_click"]) plot.on(event, ({ points }) => showTip(points[0].customdata));
      plot.on("plotly_unhover", () => (tip.hidden ||= state.pointer !== "touch")); // A finger cannot hover, so its tip stays.
      plot.on("plotly_relayout", (change) => {
        if (Object.keys(change).some((key) => key.includes("range"))) state.zoom = [plot.layout.xaxis.range, plot.layout.yaxis.range];
      });
      plot.on("plotly_doubleclick", () => set("zoom")(null));
      plot.on("plotly_legendclick", ({ curveNumber, event }) => chooseColour(curveNumber, event));
    },
  };
}
