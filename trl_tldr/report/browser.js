// The page's two lists of completions. Text from a run reaches the page only as text nodes.
"use strict";

const PAGE = 5; // prompts that are added at a time
const LONG_PROMPT = 360; // characters, from which on a prompt is folded
const SHOWN_END = 140; // characters that a folded prompt shows of each of its ends
const TOTAL = "total score";
const data = JSON.parse(document.getElementById("data").textContent);

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children.filter((child) => child !== null));
  return node;
}

function numberText(value) {
  return value === null ? "none" : String(Number(value.toFixed(2)) || Number(value.toPrecision(2)));
}

function valueOf(answer, reward) {
  const found = answer.values.find(([name]) => name === reward);
  return found ? found[1] : null;
}

// Highest first, and what has no value last.
function ranked(items, value) {
  const known = items.map((item) => [value(item), item]).filter(([number]) => number !== null);
  known.sort((one, other) => other[0] - one[0]);
  return [...known.map(([, item]) => item), ...items.filter((item) => value(item) === null)];
}

// Searching

// Any letter case and spacing match. In quotation marks, only whole words do.
function patternOf(query) {
  const quoted = query.trim().match(/^["“„](.+)["”“]$/s); // a phone types curly ones
  const text = (quoted ? quoted[1] : query).trim();
  if (!text) return null;
  const letter = "[\\p{sc=Latin}\\p{sc=Greek}\\p{sc=Cyrillic}\\p{N}]"; // other scripts may put no space between words
  const isLetter = (character) => quoted && new RegExp(letter, "u").test(character);
  const body = text.replace(/[\\^$.*+?()[\]{}|/]/g, "\\$&").replace(/\s+/g, "\\s+");
  const opening = isLetter(text[0]) ? `(?<!${letter})` : "";
  const ending = isLetter(text.at(-1)) ? `(?!${letter})` : "";
  return new RegExp(`(${opening}${body}${ending})`, "iu");
}

function holds(answer, pattern) {
  return answer.turns.some((turn) => [turn.text, ...(turn.calls || [])].some((text) => pattern.test(text)));
}

function marked(text, pattern) {
  const parts = pattern ? text.split(pattern) : [text];
  const nodes = document.createDocumentFragment();
  parts.forEach((part, at) => nodes.append(at % 2 ? element("mark", "", part) : part));
  return nodes;
}

// One prompt with its completions

// Blue above 0 and orange below, which most colour-blind readers can tell apart.
function tokensView(view, kind) {
  const scale = Math.max(1, ...view[kind].map(Math.abs));
  const tokens = view.tokens.map((token, at) => {
    const value = view[kind][at];
    const span = element("span", "", token);
    span.title = numberText(value);
    span.style.background = `rgba(${value > 0 ? "0,114,178" : "213,94,0"},${(0.6 * Math.abs(value)) / scale})`;
    return span;
  });
  return element("p", "tokens", ...tokens);
}

function turnView(turn, hasRole, pattern) {
  const calls = (turn.calls || []).map((call) => element("code", "call", marked(call, pattern)));
  const role = hasRole ? element("span", "role", turn.role) : null;
  const isBlank = !turn.text.trim() && !calls.length;
  const text = isBlank ? element("i", "note", "(empty)") : marked(turn.text.trim(), pattern);
  return element("p", turn.role === "assistant" ? "" : "reply", role, text, ...calls);
}

function criterionView(criterion) {
  const verdict = criterion.value === null ? "unread" : { 0: "no", 1: "yes" }[criterion.value];
  const line = [
    element("b", "", verdict || numberText(criterion.value)),
    ` ${criterion.text} `,
    element("span", "note", `(weight ${criterion.weight})`),
  ];
  if (!criterion.reply) return element("div", "criterion", ...line);
  return element("details", "criterion", element("summary", "", ...line), element("p", "note", criterion.reply));
}

function answerView(answer, { label = null, pattern = null, colours = "" }) {
  const [first, ...parts] = answer.values;
  const isOneReward = parts.length === 1 && first[0] === TOTAL && parts[0][1] === first[1];
  const values = (isOneReward ? parts : answer.values).map(([name, value]) =>
    element("span", "value", `${name} `, element("b", "", numberText(value))),
  );
  const text = answer.view?.[colours]
    ? [tokensView(answer.view, colours)]
    : answer.turns.map((turn) => turnView(turn, answer.turns.length > 1, pattern));
  const criteria = (answer.criteria || []).map(criterionView);
  const notes = element("div", "note", answer.notes.join(", "));
  const heading = element("div", "values", label && element("b", "label", label), ...values);
  return element("div", "answer", heading, ...text, ...criteria, notes);
}

function promptView(text, pattern) {
  const whole = element("p", "prompt", marked(text.trim(), pattern));
  if (text.length < LONG_PROMPT) return whole;
  const first = text.slice(0, SHOWN_END).replace(/\s\S{0,20}$/, ""); // without a word that was cut
  const last = text.slice(-SHOWN_END).replace(/^\S{0,20}\s/, "");
  const ends = element("summary", "prompt", `${first} […] ${last}`);
  return element("details", "", ends, whole);
}

function groupView(group, heading, answers, pattern = null) {
  const side = element("div", "side", ...answers);
  return element("article", "group", element("div", "note", ...heading), promptView(group.prompt, pattern), side);
}

// Lists

function offer(select, options) {
  select.replaceChildren(...options.map(([value, text]) => new Option(text, value)));
  select.closest("label").hidden = options.length < 2;
}

function show(section, items, view, status) {
  const list = section.querySelector(".list");
  const more = section.querySelector(".more");
  more.onclick = () => {
    const shown = list.children.length;
    list.append(...items.slice(shown, shown + PAGE).map(view));
    more.hidden = list.children.length === items.length;
  };
  list.replaceChildren();
  more.onclick();
  section.querySelector(".status").textContent = status;
}

// Calls `choose` when another source is picked, and `draw` after any change. Returns the controls.
function control(section, sources, choose, draw) {
  const form = section.querySelector("form");
  const fields = form.elements;
  const update = (event) => {
    const source = sources[fields.source.value];
    if (!event || event.target === fields.source) choose(source, fields);
    draw(source, fields);
  };
  offer(fields.source, sources.map((source, at) => [at, source.name]));
  form.addEventListener("input", update);
  form.addEventListener("submit", (event) => event.preventDefault());
  update();
  return fields;
}

function beforeAndAfter(section) {
  function choose(evaluation, fields) {
    offer(fields.policy, evaluation.choices.map(([, policy], at) => [at, evaluation.policies[policy]]));
    offer(fields.reward, evaluation.rewards.map(([name], at) => [at, name]));
    const views = evaluation.groups[0].answers.map((answer) => answer.view || {});
    const colours = [["scores", "the reward model"], ["values", "the critic"]];
    offer(fields.colours, [["", "nothing"], ...colours.filter(([kind]) => views.some((view) => view[kind]))]);
    fields.order.closest("label").hidden = !evaluation.rewards.length;
  }

  function draw(evaluation, fields) {
    const [start, policy] = evaluation.choices[fields.policy.value];
    const [reward, direction] = evaluation.rewards[fields.reward.value] || [];
    const colours = fields.colours.value;
    const change = (group) => {
      if (start === null) return null;
      const [before, after] = [start, policy].map((at) => valueOf(group.answers[at], reward));
      return before === null || after === null ? null : after - before;
    };
    let groups = evaluation.groups.filter((group) => !colours || group.answers[policy].view);
    const sign = Number(fields.order.value) * direction;
    if (sign) groups = ranked(groups, (group) => (change(group) === null ? null : sign * change(group)));

    const labels = new Map(start === null ? [[policy, ""]] : [[start, "Before: "], [policy, "After: "]]);
    if (evaluation.references !== null) labels.set(evaluation.references, "");
    const view = (group) => {
      const moved = change(group);
      const heading = moved === null ? [] : [`${reward} ${moved < 0 ? "" : "+"}${numberText(moved)}`];
      const answers = [...labels].map(([at, label]) =>
        answerView(group.answers[at], { label: label + evaluation.policies[at], colours }),
      );
      return groupView(group, heading, answers);
    };
    section.querySelector(".colours").hidden = !colours;
    show(section, groups, view, evaluation.note);
  }

  control(section, data.comparisons, choose, draw);
}

function rolloutBrowser(section) {
  function choose(stage, fields) {
    const steps = [...new Set(stage.groups.map((group) => group.step))];
    offer(fields.step, [["", "all"], ...steps.map((step) => [step, step])]);
    offer(fields.reward, stage.rewards.map((name) => [name, name]));
  }

  function draw(stage, fields) {
    const reward = fields.reward.value;
    const order = fields.order.value;
    const pattern = patternOf(fields.search.value);
    const inPrompts = fields.within.value === "prompts";
    const matches = (group, answer) => !pattern || (inPrompts ? pattern.test(group.prompt) : holds(answer, pattern));
    const groups = stage.groups.filter((group) => !fields.step.value || group.step === Number(fields.step.value));
    const found = groups.flatMap((group) =>
      group.answers.filter((answer) => matches(group, answer)).map((answer) => ({ group, answer })),
    );
    const view = (group, answers, ...further) => {
      const cards = answers.map((answer) => answerView(answer, { pattern: inPrompts ? null : pattern }));
      return groupView(group, [`Step ${group.step}`, ...further], cards, inPrompts ? pattern : null);
    };
    const whole = (group) => view(group, ranked(group.answers, (answer) => valueOf(answer, reward)));
    const single = ({ group, answer }) => {
      const button = element("button", "link", "Show its group");
      const article = view(group, [answer], ...(group.answers.length > 1 ? [" ", button] : []));
      button.onclick = () => {
        article.replaceChildren(...whole(group).childNodes);
        article.tabIndex = -1;
        article.focus(); // the button is gone, and the keyboard must keep its place
      };
      return article;
    };

    const total = groups.reduce((sum, group) => sum + group.answers.length, 0);
    const status = (pattern ? `${found.length} of ${total} episodes match. ` : "") + stage.note;
    if (order === "latest" || order === "earliest") {
      const matching = [...new Set(found.map(({ group }) => group))];
      show(section, order === "latest" ? matching.reverse() : matching, whole, status);
    } else {
      const sign = order === "highest" ? 1 : -1;
      const value = ({ answer }) => (valueOf(answer, reward) === null ? null : sign * valueOf(answer, reward));
      show(section, ranked(found, value), single, status);
    }
  }

  const fields = control(section, data.rollouts, choose, draw);
  for (const button of document.querySelectorAll("button.phrase")) {
    button.onclick = () => {
      fields.source.value = data.rollouts.findIndex((stage) => stage.name === button.dataset.stage);
      fields.search.value = `"${button.textContent}"`;
      fields.within.value = "completions";
      fields.source.dispatchEvent(new Event("input", { bubbles: true }));
      fields.search.focus({ preventScroll: true });
      fields.search.form.scrollIntoView();
    };
  }
}

if (data.comparisons.length) beforeAndAfter(document.getElementById("before-and-after"));
if (data.rollouts.length) rolloutBrowser(document.getElementById("rollouts"));

// In a notebook's frame, a link to a part of this page would load the notebook's own address.
for (const link of document.querySelectorAll('a[href^="#"]')) {
  link.onclick = (event) => {
    const target = document.getElementById(link.getAttribute("href").slice(1));
    event.preventDefault();
    target.tabIndex = -1;
    target.focus({ preventScroll: true });
    target.scrollIntoView();
  };
}
