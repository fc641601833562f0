// Elements and the text of figures. Strings only ever become text nodes and attribute values.

const byId = (id) => document.getElementById(id);

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.flat().filter(Boolean));
  return element;
}

const html = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const NONE = "–";
const threeDigits = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 }).format;
const whole = new Intl.NumberFormat("en").format;
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
const percent = (share) => `${threeDigits(100 * share)}%`;
const ratio = (value) => (value ? `${value.toFixed(value < 9.995 ? 2 : 1)}×` : NONE);

function duration(us) {
  if (!us) return NONE;
  const [unit, size] = us < 999.5 ? ["µs", 1] : us < 999500 ? ["ms", 1e3] : ["s", 1e6];
  return `${(us / size).toPrecision(3)} ${unit}`;
}

function energy(joules) {
  if (!joules) return NONE;
  const [unit, size] = joules < 999.5e-6 ? ["µJ", 1e-6] : joules < 0.9995 ? ["mJ", 1e-3] : ["J", 1];
  return `${(joules / size).toPrecision(3)} ${unit}`;
}

const consumption = (joules, watts) =>
  joules ? `${energy(joules)}, ${whole(Math.round(watts))} W` : NONE;

// { activation: "relu", bias: true, threads: 2 } as "relu, bias, threads 2".
function settings(object, leftOut = []) {
  if (object === null || typeof object !== "object") return String(object);
  return Object.entries(object)
    .filter(([key]) => !leftOut.includes(key))
    .map(([key, value]) =>
      value === true ? key : ["activation", "quantization"].includes(key) ? value : `${key} ${value}`,
    )
    .join(", ");
}

const swatch = (colour) => html("span", { class: "swatch", style: colour });
