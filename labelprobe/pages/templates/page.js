const all = (selector, root = document) => [...root.querySelectorAll(selector)];

// A group of items is one stop for the Tab key, and the arrow keys move within it.
function roving(group, selector) {
  const items = all(selector, group);
  items.forEach((item, at) => (item.tabIndex = at ? -1 : 0));
  group.onkeydown = (event) => {
    const shown = items.filter((item) => item.checkVisibility());
    const at = shown.indexOf(event.target);
    const next = shown[{ ArrowLeft: at - 1, ArrowRight: at + 1, Home: 0, End: shown.length - 1 }[event.key]];
    if (at < 0 || !next) return;
    event.preventDefault();
    next.focus();
  };
}

const switches = document.getElementById("switches");

function applySwitches() {
  const chosen = [...new FormData(switches)].filter(([, value]) => value);
  const layout = switches.elements.layout?.value;
  // The baseline stays, since every layout is read against it.
  const other = (name) => Boolean(layout) && name !== layout && name !== "excl";
  const differs = ({ dataset }, name, value) =>
    name in dataset && (name === "layout" ? other(dataset.layout) : dataset[name] !== value);
  for (const element of all("[data-data], [data-model], [data-head], [data-method], [data-layout], [data-layouts]")) {
    const lacks = layout && element.dataset.layouts && !JSON.parse(element.dataset.layouts).includes(layout);
    element.hidden = Boolean(lacks) || chosen.some(([name, value]) => differs(element, name, value));
  }
  for (const veil of all("[data-veil]")) {
    veil.hidden = ![veil.dataset.veil, ...JSON.parse(veil.dataset.also)].every(other);
  }
  for (const lead of all("[data-lead]")) lead.hidden = layout ? lead.dataset.lead !== layout : !("first" in lead.dataset);
  for (const table of all(".table")) table.hidden = !table.querySelector("tbody tr:not([hidden])");
  for (const link of all("nav a")) {
    link.parentElement.hidden = Boolean(document.getElementById(link.hash.slice(1)).closest("[hidden]"));
  }
  document.body.classList.toggle("filtered", Boolean(layout));
}

if (switches) {
  switches.addEventListener("change", applySwitches);
  addEventListener("pageshow", applySwitches);
}

function sortBy(header) {
  const body = header.closest("table").tBodies[0];
  const sign = header.ariaSort === "ascending" ? -1 : 1;
  const text = (row) => row.cells[header.cellIndex].textContent;
  const number = (row) => parseFloat(text(row).replace(/[,<]/g, ""));
  const compare = header.classList.contains("number")
    ? (a, b) => isNaN(number(a)) - isNaN(number(b)) || sign * (number(a) - number(b))
    : (a, b) => sign * text(a).localeCompare(text(b), undefined, { numeric: true });
  for (const other of header.parentElement.cells) other.ariaSort = null;
  header.ariaSort = sign > 0 ? "ascending" : "descending";
  body.append(...[...body.rows].sort(compare));
}

for (const table of all("table.cells")) {
  for (const row of table.rows) row.place = row.rowIndex;
  for (const header of table.rows[0].cells) {
    const button = document.createElement("button");
    button.append(...header.childNodes);
    header.append(button);
    header.addEventListener("click", () => sortBy(header));
  }
  roving(table.rows[0], "button");
}

// A browser leaves a control where it is if any of it is in view, even behind a table's fixed first column.
document.addEventListener("focusin", ({ target }) => {
  if (!target.matches(":is(th + th, #switches) :focus-visible")) return;
  const fixed = target.closest("tr")?.cells[0];
  if (fixed) target.closest(".scroll").style.scrollPaddingLeft = `${fixed.offsetWidth}px`;
  target.scrollIntoView({ block: "nearest", inline: "nearest" });
});

const enlarged = document.getElementById("enlarged");
for (const picture of all(".picture")) {
  picture.addEventListener("click", () => {
    const parts = [picture.closest("figure").querySelector(".files"), picture.parentElement];
    enlarged.lastElementChild.replaceChildren(...parts.map((part) => part.cloneNode(true)));
    enlarged.showModal();
  });
}
enlarged.addEventListener("click", ({ target }) => target === enlarged && enlarged.close());

addEventListener("beforeprint", () => all("main details").forEach((details) => (details.open = true)));
