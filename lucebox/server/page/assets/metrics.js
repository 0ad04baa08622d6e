// Reads /metrics, whose figures are those of all models and clients together.

export const MAX_RATES = 48;

export const metrics = {
  samples: {}, // by a name and its label, such as "generations running"
  rates: { prefill: [], decode: [] }, // in tokens a second, one for each poll that saw work
};

export function recordMetrics(text) {
  const lines = [...text.matchAll(/^lucebox_(\w+)\{\w+="(\w+)"\} (\S+)$/gm)];
  const samples = Object.fromEntries(
    lines.map(([, name, label, value]) => [`${name} ${label}`, Number(value)]),
  );
  const increase = (name) => samples[name] - (metrics.samples[name] ?? 0);
  for (const [phase, rates] of Object.entries(metrics.rates)) {
    const seconds = increase(`step_seconds_total ${phase}`);
    const tokens = increase(`step_tokens_total ${phase}`);
    if (seconds > 0 && tokens > 0) rates.push(tokens / seconds);
    if (rates.length > MAX_RATES) rates.shift();
  }
  metrics.samples = samples;
}
