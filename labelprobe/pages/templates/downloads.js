async function contentOf(address) {
  const bytes = new Blob([Uint8Array.from(atob(address.split(",")[1]), (letter) => letter.charCodeAt(0))]).stream();
  const packed = address.startsWith("data:application/gzip");
  return new Response(packed ? bytes.pipeThrough(new DecompressionStream("gzip")) : bytes).text();
}

// A table's file has a line for each row. This keeps the rows and columns that the filter and the sorting show.
function asShown(text, table, latex) {
  const lines = text.trimEnd().split("\n");
  const places = [...lines.keys()].filter((at) => !latex || lines[at].endsWith(" \\\\"));
  const cells = (line) => (latex ? line.slice(0, -3).split(" & ") : line.split(/,(?=(?:[^"]*"[^"]*")*[^"]*$)/));
  const rows = [...table.rows].filter((row) => !row.hidden).map((row) => {
    const kept = cells(lines[places[row.place]]).filter((_, at) => !row.cells[at].hidden);
    return latex ? `${kept.join(" & ")} \\\\` : kept.join(",");
  });
  places.forEach((place, at) => (lines[place] = rows[at]));
  return `${lines.filter((line) => line !== undefined).join("\n")}\n`;
}

document.addEventListener("click", async (event) => {
  const link = event.target.closest(".files a");
  const table = link?.closest(".table")?.querySelector("table");
  if (!table && !link?.download.endsWith(".gz")) return;
  event.preventDefault();
  const name = link.download.replace(/\.gz$/, "");
  const text = await contentOf(link.href);
  const href = URL.createObjectURL(new Blob([table ? asShown(text, table, name.endsWith(".tex")) : text]));
  Object.assign(document.createElement("a"), { href, download: name }).click();
});
