const tip = document.getElementById("tip");

function showTip({ target }) {
  tip.hidden = !target.classList?.contains("token");
  if (tip.hidden) return;
  // Taken from the title, whose own tooltip comes late and would lie on top of this one.
  tip.textContent = target.dataset.tip ??= target.title;
  target.ariaLabel = `${target.textContent}: ${target.dataset.tip}`;
  target.removeAttribute("title");
  const box = target.getBoundingClientRect();
  const room = document.documentElement.clientWidth - tip.offsetWidth - 8;
  tip.style.left = `${scrollX + Math.max(8, Math.min(box.left, room))}px`;
  tip.style.top = `${scrollY + box.bottom + 4}px`;
}

document.addEventListener("mouseover", showTip);
document.addEventListener("focusin", showTip);
document.addEventListener("keydown", ({ key }) => key === "Escape" && (tip.hidden = true));
for (const row of all(".tokens")) roving(row, ".token");

// `input.attention` has thousandths, a list for each of `input.heads`. An empty choice stands for all.
function drawTokens(row, input, layer, head) {
  const chosen = input.attention.filter((_, at) =>
    [layer, head].every((wanted, axis) => !wanted || !input.heads.length || input.heads[at][axis] === Number(wanted)));
  const shares = input.tokens.map((_, at) => chosen.reduce((sum, head) => sum + head[at], 0) / chosen.length / 10);
  const most = Math.max(...shares) || 1;
  row.replaceChildren(row.firstElementChild, ...input.tokens.map(({ text, look, tip, seen }, at) => {
    const token = Object.assign(document.createElement("span"), { className: `token ${look}`, textContent: text });
    token.title = seen ? `${tip}, attention ${shares[at].toFixed(1)}%` : tip;
    token.style.setProperty("--bar", `${(100 * shares[at]) / most}%`);
    return token;
  }));
  roving(row, ".token");
}

for (const view of all(".token-view")) {
  const form = view.querySelector("form");
  let stored;
  form.addEventListener("change", async () => {
    const layouts = await (stored ??= contentOf(view.dataset.source).then(JSON.parse));
    const { text, stage, layer, head } = Object.fromEntries([...form.elements].map((control) => [control.name, control]));
    let byHead = false;
    for (const row of all(".tokens", view)) {
      const input = layouts[row.dataset.layout][text.value]?.[stage.value];
      if (input) drawTokens(row, input, layer.value, head.value);
      else row.replaceChildren(row.firstElementChild, "This run has not stored that.");
      byHead ||= input?.heads.length > 0;
    }
    layer.disabled = head.disabled = !byHead;
    if (!byHead) layer.value = head.value = "";
  });
}
