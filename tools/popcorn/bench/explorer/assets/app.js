// The address's fragment holds the whole view, so that every op, filter and search has a link.

const settings = () => new URLSearchParams(location.hash.slice(1));

function linkTo(changes) {
  const next = settings();
  for (const [name, value] of Object.entries(changes)) value ? next.set(name, value) : next.delete(name);
  return `#${next}`;
}

/** A setting that this page's data does not have falls back to the first choice, and a notice says so. */
function readView(data, choicesOf) {
  const given = settings();
  const op = data.ops.find((each) => each.name === given.get("op"));
  const view = { op, sweep: given.get("sweep"), query: given.get("q") ?? "", notices: [] };
  if (given.get("op") && !op) view.notices.push(`This page has no op named ${given.get("op")}.`);
  for (const [name, choices] of Object.entries(choicesOf)) {
    const asked = given.get(name);
    const [value, label] = choices.find(([each]) => each === asked) ?? choices[0] ?? [];
    view[name] = value;
    if (asked && asked !== value) view.notices.push(`This page has no ${name} ${asked}${label ? `, so it shows ${label}` : ""}.`);
  }
  const deviceIndex = data.devices.findIndex((device) => device.name === view.device);
  return { ...view, deviceIndex, device: data.devices[deviceIndex] };
}

/** The list is one stop for Tab. The arrows move within it, and between it and the search box. */
function onListKey(event) {
  const stops = [byId("search"), ...byId("ops").querySelectorAll("a")];
  if (event.key === "Enter" && event.target === stops[0] && !event.isComposing) {
    event.preventDefault();
    stops[1]?.click();
  } else if (event.key === "ArrowDown" || event.key === "ArrowUp") {
    event.preventDefault();
    stops[stops.indexOf(event.target) + (event.key === "ArrowDown" ? 1 : -1)]?.focus();
  }
}

function onListFocus({ target }) {
  for (const link of byId("ops").querySelectorAll("a")) link.tabIndex = link === target ? 0 : -1;
}

function start(data) {
  const search = searcher(data.ops);
  const dtypes = distinct(data.ops.flatMap((op) => op.cases.flat().map((each) => each.dtype))).sort();
  const filters = {
    device: asChoices(data.devices.map(({ name }) => name)),
    dtype: [["", "all"], ...asChoices(dtypes)],
    grad: [["", "all"], ...MODES],
    time: [...TIMES],
  };
  const choices = { ...filters, model: asChoices(data.models.map(({ name }) => name)), step: asChoices(data.steps) };
  let shown = null;

  /** `place` is where the reader was in this very view. Without one, a new op starts at its heading. */
  function draw(place) {
    const view = readView(data, choices);
    const isNew = view.op !== shown;
    place ??= isNew ? { top: 0, opened: [], focused: shown === null ? "" : "heading" } : currentPlace();
    for (const name of Object.keys(filters)) byId(name).value = name === "device" ? view.device.name : view[name];
    if (byId("search").value !== view.query) byId("search").value = view.query;
    const found = search(view.query);
    byId("ops").replaceChildren(...opList(found, view, linkTo));
    byId("home").href = linkTo({ op: "", sweep: "", q: "" });
    document.title = `${view.op ? `${view.op.name} · ` : ""}Popcorn kernel explorer`;
    destroyCharts();
    const content = view.op ? opPage(view, linkTo) : overview(data, found, view, linkTo);
    document.querySelector("main").replaceChildren(element("article", content));
    if (isNew) byId("ops").querySelector("[aria-current=page]")?.scrollIntoView({ block: "nearest", inline: "center" });
    returnTo(place);
    shown = view.op;
  }

  for (const [name, each] of Object.entries(filters)) settingSelect(byId(name), each, linkTo);
  byId("search").addEventListener("input", ({ target }) => {
    history.replaceState(history.state, "", linkTo({ q: target.value }));
    draw();
  });
  document.querySelector("nav").addEventListener("keydown", onListKey);
  byId("ops").addEventListener("focusin", onListFocus);
  addEventListener("hashchange", () => draw(history.state));
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => draw());
  Chart.defaults.font.family = getComputedStyle(document.body).fontFamily;
  draw(history.state);
  keepPlaces();
}

loadData()
  .then(start)
  .catch((error) => {
    document.querySelector("main").replaceChildren(element("p.notice", `This page could not be shown: ${error}`));
    throw error;
  });
