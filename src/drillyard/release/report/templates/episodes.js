// The report's episode browser. A model wrote the data, so it reaches the page only as text nodes.
"use strict";

const PAGE_SIZE = 20;
const PREVIEW_CHARACTERS = 160;
const byId = (id) => document.getElementById(id);
const counted = (number) => number.toLocaleString("en-US");
const distinct = (values) => [...new Set(values)];

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children.filter(Boolean));
  return node;
}

// Reading the data, which packing.py wrote.

async function unpack(base64) {
  const binary = atob(base64);
  const bytes = new Uint8Array(binary.length);
  for (let at = 0; at < binary.length; at++) bytes[at] = binary.charCodeAt(at);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

function decode({ texts, rows }) {
  const blocks = (stored) => stored.map(([kind, label, text]) => ({ kind: texts[kind], label: texts[label], text: texts[text] }));
  const episodes = rows.map((row, place) => {
    const [set, policy, scenario, step, total, failed, regressed, invalid, faults, parts, metrics, length, opening, rest, columns] = row;
    return {
      place, set: texts[set], policy: texts[policy], scenario: texts[scenario], step, total, failed, regressed, invalid,
      faults: texts[faults], parts: texts[parts], metrics: texts[metrics], length,
      opening: () => blocks(opening),
      blocks: () => blocks(rest),
      columns: () => columns.map(([part, distance]) => [texts[part], episodes[place + distance]]),
      says: (matches) => matches[scenario] || [opening, rest].some((own) => own.some(([, , text]) => matches[text])),
    };
  });
  return episodes;
}

// Showing one episode.

function figure(value) {
  if (value === null) return "unscored";
  const digits = Math.abs(value) < 10 ? 3 : 1;
  return value.toLocaleString("en-US", { minimumFractionDigits: digits, maximumFractionDigits: digits });
}

function row(episode) {
  const where = [episode.set, episode.policy, episode.step !== null && `step ${episode.step}`, episode.scenario].filter(Boolean);
  const prompt = searchable(episode.opening().at(-1)?.text ?? "", false);
  const answers = episode.blocks().filter((block) => block.kind === "answer").map((block) => block.text);
  const details = element("details", "episode", element("summary", "",
    element("span", "return", figure(episode.total)),
    element("span", "where", where.join(" · ")),
    element("span", "tags",
      episode.invalid && element("span", "tag bad", "invalid"),
      episode.failed && element("span", "tag bad", "failed"),
      episode.regressed && element("span", "tag neutral", "regressed")),
    // What tells one prompt from the next usually stands at its end.
    element("span", "asked", prompt.length > PREVIEW_CHARACTERS ? `…${prompt.slice(-PREVIEW_CHARACTERS)}` : prompt),
    element("span", "preview", episode.length > 1 && `${episode.length} turns: `, answers.join(" → ").slice(0, PREVIEW_CHARACTERS))));
  details.dataset.place = episode.place;
  return details;
}

function fill(details, episode) {
  if (details.children.length > 1) return;
  const columns = episode.columns();
  const isShared = distinct(columns.map(([, shown]) => JSON.stringify(shown.opening()))).length === 1;
  const beside = element("div", "columns", ...columns.map(([part, shown]) => column(part, shown, isShared)));
  if (columns.length > 1) beside.children[columns.findIndex(([, shown]) => shown === episode)].classList.add("chosen");
  details.append(...(isShared ? episode.opening().map(block) : []), beside);
}

function block({ kind, label, text }) {
  return label ? element("div", "block", element("span", "label", label), element("pre", kind, text)) : element("p", kind, text);
}

function column(part, episode, isOpeningShared) {
  const name = episode.set === "validation" ? `${episode.policy}, step ${episode.step}` : episode.policy;
  const turns = [...(isOpeningShared ? [] : episode.opening()), ...episode.blocks()].map(block);
  const outcome = [element("p", "fault", episode.faults), ...[episode.parts, episode.metrics].map((p) => element("p", "figures", p))];
  return element("div", "column",
    element("h4", "", name, " ", element("span", "soft", part), " ", element("span", "return", figure(episode.total))),
    // Below many turns, the outcome would be out of sight.
    ...(episode.length > 1 ? [...outcome, ...turns] : [...turns, ...outcome]));
}

// Choosing episodes. A view is the filters, the page and the open episode, and stands in the address.

const MENUS = ["set", "policy", "step", "order"];
const FLAGS = ["failed", "regressed", "invalid"];

// Pasted text often brings white space along.
function searchable(text, lowered = true) {
  const line = text.replace(/\s+/g, " ").trim();
  return lowered ? line.toLowerCase() : line;
}

class Browser {
  constructor(data) {
    this.texts = data.texts;
    this.episodes = decode(data);
    this.scenarios = new Set(this.episodes.map((episode) => searchable(episode.scenario)));
    this.isOwn = (episode) => data.own.includes(episode.policy);
    const first = this.episodes.find(this.isOwn);
    this.home = { set: first?.set, policy: first?.policy };

    for (const id of [...MENUS, ...FLAGS]) byId(id).addEventListener("change", () => this.go(this.filters()));
    byId("text").addEventListener("input", () => this.search());
    byId("clear").addEventListener("click", () => this.go({}));
    byId("previous").addEventListener("click", () => this.turn(-1));
    byId("next").addEventListener("click", () => this.turn(1));
    byId("list").addEventListener("click", (event) => this.toggle(event.target.closest("summary")?.parentElement));
    addEventListener("popstate", () => this.followAddress());
    this.addShortcuts();
    for (const example of document.querySelectorAll("[data-scenario]")) this.addExample(example);
    for (const chart of document.querySelectorAll("figure[data-set]")) this.addSteps(chart);
  }

  // Ways to the episodes. They are no links, which would leave the page when a viewer embeds it with `srcdoc`.

  addShortcuts() {
    const shortcuts = [["Browse episodes", null], ["See a failed episode", "failed"], ["See a regression", "regressed"]];
    for (const [label, flag] of shortcuts) {
      const fitting = this.episodes.filter((episode) => !flag || episode[flag]);
      if (!fitting.length) continue;
      const { set, policy } = fitting.find(this.isOwn) ?? fitting[0];
      const button = element("button", "", label);
      button.addEventListener("click", () => this.jump({ set, policy, ...(flag && { [flag]: 1 }) }, Boolean(flag)));
      byId("shortcuts").append(button);
    }
  }

  addExample(line) {
    const { scenario, policy } = line.dataset;
    const episode = this.episodes.find((other) => other.scenario === scenario && other.policy === policy);
    if (!episode) return;
    const cell = line.querySelector(".what");
    const button = element("button", "plain", ...cell.childNodes);
    button.title = "See an example";
    button.addEventListener("click", () => this.jump({ set: episode.set, policy, text: scenario, episode: episode.place }));
    cell.append(button);
  }

  addSteps(chart) {
    const { set, task } = chart.dataset, first = Number(chart.dataset.first), last = Number(chart.dataset.last);
    const text = task && `${task}/`;
    const own = this.episodes.filter((episode) => episode.set === set && episode.scenario.startsWith(text) && this.isOwn(episode));
    const steps = distinct(own.map((episode) => episode.step));
    if (!steps.length) return;
    const plot = chart.querySelector(".plot");
    const nearest = ({ clientX }) => {
      const { left, width } = plot.getBoundingClientRect();
      const wanted = first + (last - first) * (clientX - left) / width;
      return steps.reduce((best, step) => (Math.abs(step - wanted) < Math.abs(best - wanted) ? step : best));
    };
    plot.classList.add("leads");
    plot.addEventListener("click", (event) => this.jump({ set, policy: own[0].policy, step: nearest(event), text }));
    plot.addEventListener("pointermove", (event) => {
      const step = nearest(event), across = `${last > first ? 100 * (step - first) / (last - first) : 50}%`;
      const [line, label] = plot.querySelectorAll(".cursor");
      for (const [node, name] of [[line, "x1"], [line, "x2"], [label, "x"]]) node.setAttribute(name, across);
      label.textContent = `step ${step}`;
    });
  }

  jump(view, opensFirst = false) {
    this.show(view);
    this.go(opensFirst ? { ...view, episode: this.found[0].place } : view);
    byId("list").querySelector("summary")?.focus({ preventScroll: true });
    this.scrollToView();
  }

  search() {
    const view = this.filters();
    // A scenario's id leads to its episodes, whichever set they are in.
    if (this.scenarios.has(searchable(view.text))) view.set = view.policy = view.step = "";
    this.go(view, { replaces: this.isTyping });
    this.isTyping = true;
  }

  turn(pages) {
    this.go({ ...this.filters(), page: this.page + pages + 1 });
    byId("list").querySelector("summary").focus();
  }

  // The browser opens or closes it after this.
  toggle(details) {
    if (!details) return;
    fill(details, this.episodes[details.dataset.place]);
    this.remember({ episode: details.open ? "" : details.dataset.place }, details.open);
  }

  // The address.

  go(view, { replaces = false } = {}) {
    this.show(view);
    this.remember({ episode: view.episode }, replaces);
  }

  remember({ episode }, replaces) {
    const view = { ...this.filters(), page: this.page && this.page + 1, episode: episode?.toString() };
    const address = `#${new URLSearchParams(Object.entries(view).filter(([, value]) => value))}`;
    this.isTyping = false;
    try {
      if (address !== location.hash) history[replaces ? "replaceState" : "pushState"](null, "", address);
    } catch {
      // A frame in a sandbox has no address of its own.
    }
  }

  followAddress(isLoading = false) {
    const view = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
    // Every view's address names its order, so one without is the page's top.
    this.show(view.order ? view : this.home);
    if (view.order) this.scrollToView();
    else if (!isLoading) requestAnimationFrame(() => scrollTo(0, 0));
  }

  scrollToView() {
    const open = byId("list").querySelector("[open]");
    (open?.previousElementSibling ? open : byId("browser")).scrollIntoView();
    if (open?.getBoundingClientRect().top > innerHeight / 3) open.scrollIntoView();
  }

  // The controls and the list.

  filters() {
    const values = [...MENUS, "text"].map((id) => [id, byId(id).value]);
    return Object.fromEntries([...values, ...FLAGS.map((id) => [id, Number(byId(id).checked)])]);
  }

  // Fills a menu with the values that occur among the episodes, and returns those that have the wanted one.
  offer(field, episodes, wanted, fallback = "") {
    const values = distinct(episodes.map((episode) => episode[field])).filter((value) => value !== null);
    if (field === "step") values.sort((a, b) => a - b);
    const menu = byId(field), options = ["", ...values.map(String)];
    if (options.length !== menu.length || options.some((value, at) => menu.options[at].value !== value)) {
      menu.replaceChildren(...options.map((value) => new Option(value || (values.length ? "all" : "only in training"), value)));
    }
    menu.value = options.includes(String(wanted ?? "")) ? wanted ?? "" : fallback;
    menu.disabled = !values.length;
    const chosen = menu.value;
    return chosen ? episodes.filter((episode) => String(episode[field]) === chosen) : episodes;
  }

  choose(view) {
    let found = this.offer("set", this.episodes, view.set);
    // The model has one name in training and another in evaluation, and stays chosen from one set to the next.
    found = this.offer("policy", found, view.policy, found.find(this.isOwn)?.policy);
    found = this.offer("step", found, view.step);
    for (const flag of FLAGS) {
      byId(flag).checked = Boolean(view[flag]);
      if (view[flag]) found = found.filter((episode) => episode[flag]);
    }
    if (byId("text").value !== (view.text ?? "")) byId("text").value = view.text ?? "";
    const text = searchable(byId("text").value);
    if (text) {
      this.lines ??= this.texts.map((stored) => searchable(stored));
      const matches = this.lines.map((line) => line.includes(text));
      found = found.filter((episode) => episode.says(matches));
    }
    byId("order").value = ["best", "played"].includes(view.order) ? view.order : "worst";
    const sign = { worst: 1, best: -1 }[byId("order").value];
    const byReturn = (a, b) => (a.total === null) - (b.total === null) || sign * (a.total - b.total);
    return sign ? [...found].sort(byReturn) : found;
  }

  show(view) {
    this.found = this.choose(view);
    const pages = Math.ceil(this.found.length / PAGE_SIZE);
    const open = this.found.findIndex((episode) => String(episode.place) === String(view.episode));
    const wanted = open < 0 ? (parseInt(view.page) || 1) - 1 : Math.floor(open / PAGE_SIZE);
    const page = this.page = Math.max(0, Math.min(wanted, pages - 1));
    const rows = this.found.slice(page * PAGE_SIZE, (page + 1) * PAGE_SIZE).map(row);
    if (open >= 0) {
      fill(rows[open % PAGE_SIZE], this.found[open]);
      rows[open % PAGE_SIZE].open = true;
    }
    byId("list").replaceChildren(...(rows.length ? rows : [element("p", "soft", "No episode passes these filters.")]));
    byId("count").textContent = `${counted(this.found.length)} of ${counted(this.episodes.length)} episodes`;
    byId("page").textContent = `Page ${counted(page + 1)} of ${counted(pages)}`;
    byId("pager").hidden = pages < 2;
    byId("previous").disabled = page === 0;
    byId("next").disabled = page + 1 >= pages;
  }
}

// The static episodes stay until this has worked, so a browser that cannot unpack the data still shows them.
unpack(byId("data").textContent).then((data) => {
  const browser = new Browser(data);
  byId("static").remove();
  for (const part of document.querySelectorAll("#browser, .with-script")) part.hidden = false;
  browser.followAddress(true);
});
