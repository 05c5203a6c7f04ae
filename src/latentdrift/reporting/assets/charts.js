// Draws each `.chart` element from the JSON inside it, which chart_encoding.py writes.
"use strict";

const FONT = "12px system-ui, sans-serif";
const LINE_HEIGHT = 15;
const Y_AXIS_MARGIN = 14;
const BAND_QUANTILE = 0.02; // a band's extremes, such as the prior's at the first rows, do not set the y range
const BAND_SAMPLE_COUNT = 500;
const textContext = Object.assign(document.createElement("canvas").getContext("2d"), { font: FONT });

function decodeArray(text, ArrayType = Float32Array, offset = 0) {
  const characters = atob(text);
  const bytes = new Uint8Array(characters.length);
  for (let index = 0; index < bytes.length; index++) bytes[index] = characters.charCodeAt(index);
  const values = new ArrayType(bytes.buffer);
  const result = new Array(values.length);
  for (let index = 0; index < values.length; index++) result[index] = Number.isNaN(values[index]) ? null : values[index] + offset;
  return result;
}

function formatNumber(value, digitCount) {
  const rounded = Number(value.toPrecision(digitCount));
  const isExtreme = rounded !== 0 && (Math.abs(rounded) < 1e-4 || Math.abs(rounded) >= 1e15);
  return isExtreme ? rounded.toExponential() : String(rounded);
}

function measureText(text) {
  return Math.max(...text.split("\n").map((line) => textContext.measureText(line).width));
}

function appendElement(parent, tag, className, textContent = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent }));
}

/** Return the y range of the visible points. `lineIndices` and `boundIndices` select columns of `plot.data`. */
function computeRange(plot, lineIndices, boundIndices) {
  const [first, last] = plot.series[0].idxs;
  let [low, high] = [Infinity, -Infinity];
  for (const values of lineIndices.map((index) => plot.data[index])) {
    for (let index = first; index <= last; index++) {
      if (values[index] !== null && values[index] < low) low = values[index];
      if (values[index] !== null && values[index] > high) high = values[index];
    }
  }
  const stride = Math.max(1, Math.ceil((last - first) / BAND_SAMPLE_COUNT));
  for (const values of boundIndices.map((index) => plot.data[index])) {
    const samples = [];
    for (let index = first; index <= last; index += stride) if (values[index] !== null) samples.push(values[index]);
    samples.sort((a, b) => a - b);
    const rank = Math.floor(BAND_QUANTILE * samples.length);
    if (samples.length) [low, high] = [Math.min(low, samples[rank]), Math.max(high, samples.at(-1 - rank))];
  }
  if (low > high) return [0, 1];
  if (low === 0 && high === 0) high = 1; // such as a flag that is never set
  const margin = 0.06 * (high - low) + 1e-9 * Math.abs(high);
  return high > low ? [low - margin, high + margin] : [low - Math.abs(low) / 10 - 1e-3, high + Math.abs(high) / 10 + 1e-3];
}

/** Return the indices of the visible values that no line segment reaches. */
function findIsolatedPoints(plot, seriesIndex, isShown) {
  if (isShown) return null;
  const values = plot.data[seriesIndex];
  const [first, last] = plot.series[0].idxs;
  const indices = [];
  for (let index = first; index <= last; index++) {
    if (values[index] !== null && values[index - 1] == null && values[index + 1] == null) indices.push(index);
  }
  return indices.length ? indices : null;
}

/** Steps narrower than a pixel look like a line, which uPlot draws much faster. */
function buildSteppedPaths(plot, seriesIndex, first, last) {
  const buildPaths = last - first > plot.bbox.width ? uPlot.paths.linear() : uPlot.paths.stepped({ align: 1 });
  return buildPaths(plot, seriesIndex, first, last);
}

class ChartView {
  constructor(container) {
    this.chart = JSON.parse(container.querySelector("script").textContent);
    this.container = container;
    this.positions = decodeArray(this.chart.positions, Float64Array);
    this.shaded = this.chart.shaded && decodeArray(this.chart.shaded);
    this.tickLabels = this.chart.labels?.map((label) => label.replace(/(?<=\d)T(?=\d\d:)/, " ").replaceAll(" ", "\n"));
    this.tickWidth = Math.max(0, ...(this.tickLabels ?? []).map(measureText));
    this.yAxisWidths = new Map();
    this.syncKey = Symbol();
    this.plots = [];
    for (const panel of this.chart.panels) this.plots.push(this.createPlot(panel, panel === this.chart.panels.at(-1)));
    this.createFooter();
    new ResizeObserver(() => this.resizePlots()).observe(container);
  }

  createPlot(panel, hasTickLabels) {
    const data = [this.positions];
    const series = [{ label: "at", value: (_, position, __, index) => this.formatPoint(position, index) }];
    const [bands, lineIndices, boundIndices] = [[], [], []];
    const header = appendElement(this.container, "div", "panel-header");
    appendElement(header, "b", "", panel.title);
    for (const trace of panel.traces) {
      const [values, ...bounds] = trace.arrays.map((text) => decodeArray(text, Float32Array, trace.offset));
      const gaps = (plot, _, __, ___, nullGaps) => this.addBreaks(plot, nullGaps);
      lineIndices.push(data.push(values) - 1);
      series.push({
        label: trace.label + (bounds.length ? " with 90% band" : ""),
        stroke: trace.colour,
        width: 1,
        gaps,
        paths: trace.isStepped ? buildSteppedPaths : undefined,
        points: { size: 3, space: 12, fill: trace.colour, filter: findIsolatedPoints },
        value: (_, value) => (value === null ? "" : formatNumber(value, 7)),
      });
      for (const bound of bounds) {
        boundIndices.push(data.push(bound) - 1);
        series.push({ class: "bound", stroke: "transparent", gaps, points: { show: false } });
      }
      if (bounds.length) bands.push({ series: [data.length - 1, data.length - 2], fill: `${trace.colour}38` });
    }
    const xAxis = this.createXAxis(hasTickLabels);
    const options = {
      width: this.container.clientWidth,
      height: panel.height + xAxis.size,
      padding: [8, 8, 0, 0],
      series,
      bands,
      axes: [xAxis, this.createYAxis()],
      scales: { x: { time: false }, y: { range: (plot) => computeRange(plot, lineIndices, boundIndices) } },
      cursor: { y: false, points: { show: false }, sync: { key: this.syncKey } },
      legend: { mount: (_, legend) => header.append(legend) },
      hooks: { drawClear: [(plot) => this.drawBackground(plot)] },
    };
    return new uPlot(options, data, this.container);
  }

  createXAxis(hasTickLabels) {
    const lineCount = (this.tickLabels ?? []).reduce((count, label) => Math.max(count, label.split("\n").length), 1);
    const axis = {
      font: FONT,
      lineGap: LINE_HEIGHT / 12,
      grid: { stroke: "#ececec", width: 1 },
      ticks: { show: false },
      size: hasTickLabels ? 10 + LINE_HEIGHT * lineCount : 8,
      space: (_, __, low, high) => 45 + Math.max(...[low, high].map((value) => measureText(formatNumber(value, 4)))),
      values: (plot, positions) => {
        const labels = positions.map((position) => this.formatTick(plot, position));
        return labels.map((label, index) => (hasTickLabels && this.isInside(plot, positions[index], label) ? label : null));
      },
    };
    if (this.tickLabels) axis.splits = (plot) => this.selectLabelledTicks(plot);
    return axis;
  }

  /** All panels take the width of the widest y axis, so that their x axes line up. */
  createYAxis() {
    return {
      font: FONT,
      grid: { stroke: "#ececec", width: 1 },
      ticks: { show: false },
      space: (_, __, ___, ____, height) => Math.min(height / 5, 26), // at least two ticks
      incrs: Array.from({ length: 64 }, (_, index) => [1, 2, 5].map((digit) => Number(`${digit}e${index - 32}`))).flat(),
      values: (_, values) => values.map((value) => formatNumber(value, 12)),
      size: (plot, labels) => {
        const previousWidth = Math.max(0, ...this.yAxisWidths.values());
        this.yAxisWidths.set(plot, Math.ceil(Math.max(30, ...(labels ?? []).map(measureText))) + Y_AXIS_MARGIN);
        const width = Math.max(...this.yAxisWidths.values());
        if (width !== previousWidth) {
          clearTimeout(this.alignmentTimer);
          this.alignmentTimer = setTimeout(() => this.plots.forEach((other) => other.redraw(false, true)));
        }
        return width;
      },
    };
  }

  selectLabelledTicks(plot) {
    const { min, max } = plot.scales.x;
    const spacing = ((max - min) * (this.tickWidth + 30)) / (plot.bbox.width / uPlot.pxRatio);
    const ticks = [];
    for (let index = 0; index < this.positions.length; index += this.chart.labelStride) {
      const position = this.positions[index];
      if (position >= (ticks.length ? ticks.at(-1) + spacing : min + spacing / 4) && position <= max) ticks.push(position);
    }
    return ticks;
  }

  formatTick(plot, position) {
    if (!this.tickLabels) return formatNumber(position, 15);
    return this.tickLabels[Math.floor(plot.valToIdx(position) / this.chart.labelStride)];
  }

  formatPoint(position, index) {
    if (position === null) return "";
    if (!this.chart.labels) return formatNumber(position, 15);
    const prefix = index % this.chart.labelStride ? "after " : "";
    return prefix + this.chart.labels[Math.floor(index / this.chart.labelStride)];
  }

  isInside(plot, position, label) {
    const { min, max } = plot.scales.x;
    const centre = (plot.bbox.left + (plot.bbox.width * (position - min)) / (max - min)) / uPlot.pxRatio;
    return measureText(label) / 2 <= Math.min(centre, plot.width - centre);
  }

  addBreaks(plot, gaps) {
    const getPixel = (index) => plot.valToPos(this.positions[index], "x", true);
    const breaks = this.chart.bucketSize > 1 ? [] : this.chart.breaks.map((index) => [getPixel(index - 1), getPixel(index)]);
    return [...gaps, ...breaks].sort((first, second) => first[0] - second[0]);
  }

  drawBackground(plot) {
    const { left, top, width, height } = plot.bbox;
    const getPixel = (index) => Math.min(Math.max(plot.valToPos(this.positions[index], "x", true), left), left + width);
    plot.ctx.save();
    plot.ctx.fillStyle = "rgb(0 0 0 / 6%)";
    for (let start = this.shaded?.indexOf(1) ?? -1; start >= 0; ) {
      const stop = this.shaded.indexOf(0, start);
      const [startPixel, stopPixel] = [getPixel(start), getPixel(stop < 0 ? this.positions.length - 1 : stop)];
      if (stopPixel > startPixel) plot.ctx.fillRect(startPixel, top, Math.max(stopPixel - startPixel, 1), height);
      start = stop < 0 ? -1 : this.shaded.indexOf(1, stop);
    }
    plot.ctx.restore();
  }

  /** Buttons do what dragging does, for a touch screen or a keyboard. */
  createFooter() {
    const footer = appendElement(this.container, "div", "chart-footer");
    appendElement(footer, "span", "axis-title", this.chart.title);
    const actions = [["Earlier", "◂", 1, -0.5], ["Zoom in", "+", 0.5, 0], ["Zoom out", "−", 2, 0], ["Later", "▸", 1, 0.5], ["Show all", "all", Infinity, 0]];
    const buttons = appendElement(footer, "span", "buttons");
    for (const [title, text, scale, shift] of actions) {
      Object.assign(appendElement(buttons, "button", "", text), { title, onclick: () => this.moveView(scale, shift) });
    }
    if (this.chart.bucketSize > 1) {
      appendElement(this.container, "p", "note", `Lines show the minimum and maximum of every ${this.chart.bucketSize} rows.`);
    }
  }

  /** Multiply the visible interval's width by `scale`, and move it by `shift` widths. */
  moveView(scale, shift) {
    const { min, max } = this.plots[0].scales.x;
    const [first, last] = [this.positions[0], this.positions.at(-1)];
    const width = Math.min((max - min) * scale, last - first);
    const start = Math.min(Math.max((min + max - width) / 2 + shift * width, first), last - width);
    for (const plot of this.plots) plot.setScale("x", { min: start, max: start + width });
  }

  resizePlots() {
    const width = this.container.clientWidth;
    for (const plot of this.plots) if (plot.width !== width) plot.setSize({ width, height: plot.height });
  }
}

const chartViews = Array.from(document.querySelectorAll(".chart"), (container) => new ChartView(container));
