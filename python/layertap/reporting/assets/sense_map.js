// The sense map: one dot for each occurrence, under a layer slider and two switches.

function sentenceOf([before, word, after]) {
  return element("p", { className: "sentence", dir: "auto" }, before, element("mark", {}, word), after);
}

function shortened([before, word, after], reach = 55) {
  const [left, right] = [[...before], [...after]];
  const lead = left.length > reach ? `…${left.slice(-reach).join("")}` : before;
  return [lead, word, right.length > reach ? `${right.slice(0, reach).join("")}…` : after];
}

function meterOf(label, cosine) {
  const bar = element("div");
  bar.style.width = `${Math.max(0, cosine ?? 0) * 100}%`;
  const value = element("b", {}, cosine === null ? "n/a" : cosine.toFixed(2).replace("-0.00", "0.00"));
  return element("div", { className: "meter" }, label, value, element("div", { className: "track" }, bar));
}

function legendOf(map) {
  return map.colours.map(({ name, count, typical }, group) => {
    const heading = element("p", {}, element("b", {}, name), element("span", { className: "soft" }, ` · ${count}`));
    const sentences = typical.map((dot) => sentenceOf(shortened(map.contexts[dot])));
    const entry = element("div", { className: "colour" }, heading, ...sentences);
    entry.style.borderColor = colourOf(group);
    return entry;
  });
}

// One scale serves every layer and transform, so that a tight cloud looks tight.
function rangesOf(map) {
  const points = map.frames.flat().flatMap((frame) => frame.points);
  return [0, 1].map((side) => {
    const [low, high] = [Math.min, Math.max].map((pick) => points.reduce((so, point) => pick(so, point[side]), 0));
    const margin = 0.06 * (high - low) || 0.1;
    return [low - margin, high + margin];
  });
}

function senseMapSection() {
  const state = { word: 0, layer: report.layers.length - 1, contextual: 1, variant: 0 };
  const plot = element("div", { id: "map" });
  const tip = element("div", { id: "tip", role: "tooltip", hidden: true });
  const [colours, meters] = ["colours", "meters"].map((id) => element("div", { id }));
  const caption = element("p", { className: "note" });
  const layerName = element("output");

  function draw() {
    const map = report.maps[state.word];
    const frame = map.frames[state.variant][state.layer];
    const points = state.contextual ? frame.points : frame.points.map(() => [0, 0]);
    const [traces, layout] = drawDots({ points, groups: map.groups, names: map.colours.map(({ name }) => name) });
    [layout.xaxis.range, layout.yaxis.range] = rangesOf(map);

    const sampled = map.count > points.length ? `A sample of ${points.length} from ${map.count} occurrences. ` : "";
    const shown = frame.shown === null ? "" : `The plane holds ${Math.round(100 * frame.shown)}% of the variance. `;
    const single = "A static vector, here the mean of all occurrences, is the same in every sentence. ";
    caption.textContent = sampled + (state.contextual ? shown : single) + report.coloured;
    layerName.textContent = `Layer ${report.layers[state.layer]}`;
    tip.hidden = true;
    colours.replaceChildren(...legendOf(map));
    meters.replaceChildren(
      meterOf(`Cosine between two of “${map.word}”`, state.contextual ? frame.cosine : 1),
      meterOf("Cosine between any two rows", report.anisotropy[state.variant][state.layer]),
    );
    return Plotly.react(plot, traces, layoutOf(layout), CONFIG);
  }

  function showTip({ points: [point] }) {
    const { contexts } = report.maps[state.word];
    const shared = element("p", { className: "note" }, `All ${contexts.length} occurrences share this point.`);
    tip.replaceChildren(sentenceOf(contexts[point.customdata]), state.contextual ? "" : shared);
    Object.assign(tip, { hidden: false }).style.left = 0;
    const [x, y] = [(point.bbox.x0 + point.bbox.x1) / 2, point.bbox.y0];
    tip.style.left = `${Math.max(4, Math.min(x - tip.offsetWidth / 2, plot.offsetWidth - tip.offsetWidth))}px`;
    tip.style.top = `${y > tip.offsetHeight + 12 ? y - tip.offsetHeight - 6 : y + 26}px`;
  }

  const set = (key) => (value) => draw(Object.assign(state, { [key]: value }));
  const slider = element("input", { id: "layer", type: "range", min: 0, max: state.layer, ariaLabel: "Layer" });
  Object.assign(slider, { value: state.layer, oninput: () => set("layer")(slider.valueAsNumber) });
  const title = () => [report.maps[state.word].word, layerName.textContent, report.variants[state.variant]].join(", ");
  const controls = element(
    "div",
    { className: "controls" },
    switchOf("word", "Word", report.maps.map(({ word }) => word), state.word, set("word")),
    element("label", { className: "slider" }, layerName, slider),
    switchOf("context", "Kind of vector", ["static", "contextual"], state.contextual, set("contextual")),
    switchOf("variant", "Transform", report.variants, state.variant, set("variant")),
    saveButtons(plot, title),
  );
  const canvas = element("div", { className: "canvas" }, plot, tip);
  const stage = element("div", { className: "stage" }, canvas, element("aside", {}, colours, meters, caption));
  const subtitle = "One dot for each occurrence, on the plane where they differ most. Point at one to read it.";
  return {
    section: sectionOf("Word senses", subtitle, element("div", { className: "card" }, controls, stage)),
    async draw() {
      await draw();
      plot.on("plotly_hover", showTip);
      plot.on("plotly_unhover", () => (tip.hidden = true));
    },
  };
}
