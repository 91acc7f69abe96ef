// Which part of the sense map is in view. A view is a pair of ranges: [[left, right], [bottom, top]].

const ZOOM_STEP = 1.6;
const PAN_STEP = 0.2; // as a share of the view

// One view serves every layer and transform, so that a tight cloud looks tight.
function wholeView(map) {
  const points = map.frames.flat().flatMap((frame) => frame.points);
  return [0, 1].map((side) => {
    const [low, high] = [Math.min, Math.max].map((pick) => points.reduce((extreme, point) => pick(extreme, point[side]), 0));
    const margin = 0.06 * (high - low) || 0.1;
    return [low - margin, high + margin];
  });
}

// Plotly widens one range of the view that it was given, so that both axes have the same scale.
const viewOf = (plot) => [[...plot.layout.xaxis.range], [...plot.layout.yaxis.range]];

const centreOf = (view) => view.map(([low, high]) => (low + high) / 2);
const isInView = (point, view) => view.every(([low, high], side) => low <= point[side] && point[side] <= high);
const isAsWide = (view, other) => view.every(([low, high], side) => high - low >= 0.999 * (other[side][1] - other[side][0]));

function viewAround(centre, view, magnification = 1) {
  return view.map(([low, high], side) => [-1, 1].map((sign) => centre[side] + (sign * (high - low)) / 2 / magnification));
}

function panned(view, direction) {
  return view.map(([low, high], side) => [low, high].map((end) => end + direction[side] * PAN_STEP * (high - low)));
}

// Return where a point is drawn, in pixels from the top left corner of the plot's parent.
function pixelsOf([x, y], plot) {
  const [[left, right], [bottom, top]] = viewOf(plot);
  const [area, parent] = [plot.querySelector(".nsewdrag"), plot.parentNode].map((node) => node.getBoundingClientRect());
  return [area.x - parent.x + (area.width * (x - left)) / (right - left), area.y - parent.y + (area.height * (top - y)) / (top - bottom)];
}
