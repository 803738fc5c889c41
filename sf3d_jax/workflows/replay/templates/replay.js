"use strict";
const getElement = (id) => document.getElementById(id);
const payload = JSON.parse(getElement("payload").textContent);
const { colors, interval, camera_paths: cameraPaths, camera_path_indices: cameraPathIndices } = payload;
const lastFrame = payload.conditions[0].x[0].length - 1;
const toDegrees = (radians) => (radians * 180) / Math.PI;

function setAttributes(node, attributes) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  return node;
}

function appendElement(parent, tag, attributes = {}, text = "") {
  const node = document.createElementNS(parent.namespaceURI, tag);
  node.textContent = text;
  return parent.appendChild(setAttributes(node, attributes));
}

function interpolateAlongRoad(path, values, station) {
  station = Math.min(station, path.station.at(-1));
  const index = Math.max(path.station.findIndex((candidate) => candidate >= station), 1);
  const fraction = (station - path.station[index - 1]) / (path.station[index] - path.station[index - 1]);
  return values[index - 1] + fraction * (values[index] - values[index - 1]);
}

// Draw the axes, and return the functions that map data to SVG coordinates.
function drawChart(svg, left, width, [x0, x1], [y0, y1], title) {
  const x = (value) => left + (width * (Math.min(Math.max(value, x0), x1) - x0)) / (x1 - x0);
  const y = (value) => 128 - (108 * (Math.min(Math.max(value, y0), y1) - y0)) / (y1 - y0);
  const computeTicks = (low, high, maxTickCount) => {
    const step = [1, 2, 5, 10, 20, 50, 100, 200, 500].find((candidate) => (high - low) / candidate <= maxTickCount) ?? 1000;
    const firstIndex = Math.ceil(low / step);
    return Array.from({ length: Math.floor(high / step) - firstIndex + 1 }, (_, i) => (firstIndex + i) * step);
  };
  for (const value of computeTicks(y0, y1, 4)) {
    appendElement(svg, "line", { x1: left, x2: left + width, y1: y(value), y2: y(value), stroke: "#e6eaee" });
    appendElement(svg, "text", { x: left - 5, y: y(value) + 4, "text-anchor": "end" }, value);
  }
  for (const value of computeTicks(x0, x1, 8)) appendElement(svg, "text", { x: x(value), y: 144, "text-anchor": "middle" }, value);
  const heading = appendElement(svg, "text", { x: left, y: 11 }, title);
  return { x, y, heading };
}

function createRoadView(svg, condition) {
  const [viewLength, viewWidth] = payload.viewport;
  setAttributes(svg, { viewBox: [-viewLength / 2, -viewWidth / 2, viewLength, viewWidth].join(" ") });
  const world = appendElement(svg, "g");
  for (const polygon of condition.polygons) appendElement(world, "polygon", { points: polygon.points.join(" "), fill: polygon.color });
  const signals = payload.signals.map(({ points, lights }) => [appendElement(world, "polygon", { class: "signal", points: points.join(" ") }), lights]);
  const cars = payload.length.map((length, index) => {
    const width = payload.width[index];
    const car = appendElement(world, "rect", { class: "car", x: -length / 2, y: -width / 2, width: length, height: width, rx: Math.min(0.4, width / 4), "stroke-width": 0.2 });
    appendElement(car, "title", {}, `Vehicle ${index}`);
    car.onclick = () => ((getElement("vehicle").value = index), renderFrame());
    return car;
  });
  return (vehicle, frame) => {
    const path = cameraPaths[cameraPathIndices[vehicle]];
    const [x, y, heading] = [path.x, path.y, path.heading].map((values) => interpolateAlongRoad(path, values, condition.station[vehicle][frame]));
    setAttributes(world, { transform: `scale(1 -1) rotate(${-toDegrees(heading)}) translate(${-x} ${-y})` });
    for (const [stopLine, lights] of signals) setAttributes(stopLine, { fill: colors.lights[lights[frame]] });
    cars.forEach((car, index) => {
      const hasFailed = (condition.failure_time[index] ?? Infinity) <= frame * interval + 1e-6;
      setAttributes(car, {
        transform: `translate(${condition.x[index][frame]} ${condition.y[index][frame]}) rotate(${toDegrees(condition.heading[index][frame])})`,
        fill: colors[hasFailed ? "failed" : index === vehicle ? "selected" : "default"],
        visibility: condition.present[index][frame] ? "visible" : "hidden",
        stroke: index === vehicle ? colors.text : "none",
      });
    });
  };
}

function createWheelView(svg, condition) {
  const radius = 29;
  appendElement(svg, "text", { x: 4, y: 11 }, "Friction circles");
  const forces = [[34, 50], [98, 50], [34, 114], [98, 114]].map(([cx, cy]) => {
    appendElement(svg, "circle", { class: "friction-limit", cx, cy, r: radius, stroke: colors.default });
    return [cx, cy, appendElement(svg, "line", { x1: cx, y1: cy, "stroke-width": 3, "stroke-linecap": "round" })];
  });
  return (vehicle, frame) =>
    forces.forEach(([cx, cy, force], wheel) => {
      const longitudinal = condition.longitudinal_utilization[vehicle][wheel][frame];
      const lateral = condition.lateral_utilization[vehicle][wheel][frame];
      setAttributes(force, { x2: cx - radius * lateral, y2: cy - radius * longitudinal, stroke: colors[Math.hypot(longitudinal, lateral) > 0.98 ? "failed" : "selected"] });
    });
}

function createAccelerationView(svg, condition) {
  const { x, y, heading } = drawChart(svg, 180, 470, [0, lastFrame * interval], payload.acceleration_range, "Acceleration in m/s² over time in s:");
  const curves = [["requested", colors.default], ["realized", colors.selected]].map(([name, color]) => {
    appendElement(heading, "tspan", { dx: 8, style: `fill: ${color}; font-weight: 600` }, name);
    return [name, appendElement(svg, "polyline", { stroke: color, "stroke-width": 1.4 })];
  });
  const failureMarker = appendElement(svg, "line", { y1: 20, y2: 128, stroke: colors.failed, "stroke-dasharray": 3 });
  const timeCursor = appendElement(svg, "line", { y1: 20, y2: 128, stroke: colors.text });
  return (vehicle, frame) => {
    for (const [name, curve] of curves) setAttributes(curve, { points: condition[name][vehicle].flatMap((value, i) => (value === null ? [] : [x(i * interval), y(value)])).join(" ") });
    const failureSeconds = condition.failure_time[vehicle];
    setAttributes(failureMarker, { x1: x(failureSeconds), x2: x(failureSeconds), visibility: failureSeconds === null ? "hidden" : "visible" });
    setAttributes(timeCursor, { x1: x(frame * interval), x2: x(frame * interval) });
  };
}

function createHeightView(svg, condition) {
  const group = appendElement(svg, "g");
  return (vehicle, frame) => {
    const pathIndex = cameraPathIndices[vehicle];
    const path = cameraPaths[pathIndex];
    const height = condition.heights[pathIndex];
    const station = condition.station[vehicle][frame];
    const allHeights = payload.conditions.flatMap((entry) => entry.heights[pathIndex]);
    const range = [allHeights.reduce((a, b) => Math.min(a, b)) - 1, allHeights.reduce((a, b) => Math.max(a, b)) + 1];
    group.replaceChildren();
    const { x, y } = drawChart(group, 700, 285, path.profile, range, "Height in m along the road");
    appendElement(group, "polyline", { stroke: colors.default, "stroke-width": 1.6, points: path.station.map((arcLength, i) => [x(arcLength), y(height[i])]).join(" ") });
    appendElement(group, "circle", { r: 4, fill: colors.selected, cx: x(station), cy: y(interpolateAlongRoad(path, height, station)) });
  };
}

const views = [...document.querySelectorAll("section")].flatMap((section, index) => {
  const condition = payload.conditions[index];
  const [outcome, road, charts] = [".outcome", ".road", ".charts"].map((selector) => section.querySelector(selector));
  const updateCaption = (vehicle, frame) => {
    const speed = condition.speed[vehicle][frame];
    outcome.textContent = `vehicle ${vehicle}, ${condition.outcomes[vehicle]}` + (speed === null ? "" : `; speed ${(Math.round(speed * 10) / 10).toFixed(1)} m/s`);
  };
  return [updateCaption, createRoadView(road, condition), createWheelView(charts, condition), createAccelerationView(charts, condition), createHeightView(charts, condition)];
});

const getFailureTime = () => payload.conditions[1].failure_time[getElement("vehicle").value] ?? payload.conditions[0].failure_time[getElement("vehicle").value];
let timer = null;

function renderFrame() {
  const frame = Number(getElement("time").value);
  for (const view of views) view(Number(getElement("vehicle").value), frame);
  getElement("clock").textContent = `${(frame * interval).toFixed(1)} s`;
  getElement("failure").disabled = getFailureTime() === null;
}

function pausePlayback() {
  clearInterval(timer);
  timer = null;
  getElement("play").textContent = "Play";
}

function seekToFrame(frame) {
  getElement("time").value = frame;
  if (frame >= lastFrame) pausePlayback();
  renderFrame();
}

getElement("play").onclick = () => {
  if (timer !== null) return pausePlayback();
  if (Number(getElement("time").value) === lastFrame) seekToFrame(0);
  timer = setInterval(() => seekToFrame(Number(getElement("time").value) + 1), 1000 * interval);
  getElement("play").textContent = "Pause";
};
getElement("failure").onclick = () => (pausePlayback(), seekToFrame(Math.ceil(getFailureTime() / interval - 1e-6)));
getElement("time").max = lastFrame;
getElement("time").oninput = getElement("vehicle").onchange = renderFrame;
payload.conditions[1].outcomes.forEach((outcome, index) => getElement("vehicle").add(new Option(`Vehicle ${index}: ${outcome}`, index)));
getElement("vehicle").value = payload.vehicle;
renderFrame();
