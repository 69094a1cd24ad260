// Finds ops by name, family, summary or implementation, the best match first.

const OTHER_NAMES = new Map([
  ["attn", "flash_attention sdpa scaled_dot_product_attention"],
  ["attn_varlen", "flash_attention packed"],
  ["experts", "moe mixture_of_experts"],
  ["linear_cross_entropy", "fused_linear_cross_entropy"],
  ["momoe", "moe mixture_of_experts"],
  ["rope", "rotary"],
  ["swish", "silu"],
]);

/** So that RMSNorm, rms-norm and rms_norm are one word. */
const plain = (text) => text.toLowerCase().replace(/[_-]/g, "");

/** Returns a function from a query to its ops, best first, and to the implementations that it names, if any. */
function searcher(ops) {
  const entries = ops.map((op) => ({
    op,
    name: plain(op.name),
    names: plain(`${op.name} ${OTHER_NAMES.get(op.name) ?? ""} ${op.family}`),
    summary: plain(op.doc ?? "").split(/\W+/),
    impls: distinct(resultsOf(op.cases.flat()).map((result) => result.impl)),
  }));
  const everyImpl = distinct(entries.flatMap((entry) => entry.impls));

  /** The start of an implementation's name stands for it, unless ops go by that too. */
  function implsNamed(word) {
    const whole = everyImpl.filter((impl) => [impl, impl.split(":")[0]].map(plain).includes(word));
    if (whole.length || entries.some(({ names }) => names.includes(word))) return whole;
    return everyImpl.filter((impl) => plain(impl).startsWith(word));
  }

  return (query) => {
    const typed = plain(query).split(/\s+/).filter(Boolean);
    const impls = distinct(typed.flatMap(implsNamed));
    const words = typed.filter((word) => !implsNamed(word).length);
    const matches = [
      ({ name }) => name === words.join(""),
      ({ name }) => name.startsWith(words.join("")),
      ({ name }) => words.every((word) => name.includes(word)),
      ({ names }) => words.every((word) => names.includes(word)),
      ({ names, summary }) => words.every((word) => names.includes(word) || summary.some((each) => each.startsWith(word))),
    ];
    const offered = entries.filter((entry) => !impls.length || impls.some((impl) => entry.impls.includes(impl)));
    return { ops: distinct(matches.flatMap((match) => offered.filter(match))).map(({ op }) => op), impls };
  };
}
