const all = (selector) => [...document.querySelectorAll(selector)];
const lines = all("button.line");
const source = document.getElementById("source");
const lineWith = (id) => lines.find((line) => line.dataset.line === id);
const has = (ids, id) => ids.split(" ").includes(id);

// With no line, every kernel shows.
function choose(line) {
  const id = line?.dataset.line;
  for (const each of lines) {
    each.setAttribute("aria-pressed", each === line);
    each.tabIndex = each === (line ?? lines[0]) ? 0 : -1;
  }
  for (const each of all("[data-for]"))
    each.hidden = line ? !has(each.dataset.for, id) : !("kernel" in each.dataset);
  for (const each of all("#details [data-lines]"))
    each.classList.toggle("chosen", has(each.dataset.lines, id));
  document.getElementById("chosen").textContent = line ? `Kernels of ${line.dataset.name}` : "All kernels";
  document.getElementById("all").hidden = !line;
  document.getElementById("details").scrollTop = 0;
}

function goTo(line) {
  if (!line) return;
  choose(line);
  line.focus();
}

for (const line of lines) line.onclick = () => choose(line);
for (const link of all("[data-goes-to]"))
  link.onclick = () => goTo(lineWith(link.dataset.goesTo));
document.getElementById("all").onclick = () => choose();
source.onkeydown = (event) => {
  const at = lines.indexOf(document.activeElement);
  const next = { ArrowDown: at + 1, ArrowUp: at - 1, Home: 0, End: lines.length - 1 }[event.key];
  if (next === undefined) return;
  event.preventDefault();
  goTo(lines[next]);
};

const first = lineWith(source.dataset.first);
choose(first);
if (first) source.scrollTop = first.offsetTop - 160;
