const switches = document.getElementById("switches");

function applySwitches() {
  const chosen = [...new FormData(switches)].filter(([, value]) => value);
  for (const element of document.querySelectorAll("[data-data], [data-model], [data-head], [data-layout]")) {
    element.hidden = chosen.some(([name, value]) => {
      const own = element.dataset[name];
      // The baseline stays, since every layout is read against it.
      return own !== undefined && own !== value && !(name === "layout" && own === "excl");
    });
  }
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

for (const header of document.querySelectorAll(".sortable th")) {
  header.tabIndex = 0;
  header.addEventListener("click", () => sortBy(header));
  header.addEventListener("keydown", (event) => event.key === "Enter" && sortBy(header));
}

const tip = document.getElementById("tip");
document.addEventListener("mouseover", ({ target }) => {
  tip.hidden = !target.classList.contains("token");
  if (tip.hidden) return;
  // Taken from the title, whose own tooltip comes late and would lie on top of this one.
  tip.textContent = target.dataset.tip ??= target.title;
  target.removeAttribute("title");
  const box = target.getBoundingClientRect();
  tip.style.left = `${scrollX + Math.min(box.left, innerWidth - tip.offsetWidth - 24)}px`;
  tip.style.top = `${scrollY + box.bottom + 4}px`;
});
