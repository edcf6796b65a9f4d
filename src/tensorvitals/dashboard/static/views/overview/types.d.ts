// What overview/report answers: see analysis/report.py.

type Float = number | string;

export interface Finding {
  kind: string;
  severity: "note" | "warning" | "error";
  step: number;
  rank: number;
  where: string;
  message: string;
  advice: string;
  phase: string | null;
  op: string | null;
  source: string | null;
  micro_batch: number | null;
  samples: number[] | null;
  sample_ids: (number | string)[] | null;
  incident: string | null;
  signal: string | null;
  slot: number | null;
  measured: Float | null;
  threshold: Float | null;
}

export interface Report {
  name: string;
  state: string;
  imported_from: string | null;
  error: string | null;
  first_step: number;
  last_step: number | null;
  ranks: number;
  unrecorded_ranks: number[];
  casualties: { rank: number; state: string; last_step: number | null; error: string | null }[];
  losses: { name: string; module: string | null; first: Float; last: Float }[];
  headlines: {
    role: string;
    name: string;
    first: Float;
    last: Float;
    median: Float;
    peak: Float;
  }[];
  throughput: {
    steps_per_second: number;
    samples_per_second: number | null;
    tokens_per_second: number | null;
    is_estimate: boolean;
    mfu: number | null;
  } | null;
  findings: Finding[];
  checks: {
    kind: string;
    status: "passed" | "failed" | "note" | "not applicable";
    details: string[];
    needs_command: boolean;
  }[];
  layers: { name: string; signal: string; reason: string }[];
  uncovered: { reason: string; names: string[]; signals: string[] }[];
  gaps: { what: string; step: number; last_step: number; reason: string }[];
  damaged: Record<string, string>;
  unreadable: string[];
  cost: { share: number } | null;
  disk_bytes: number;
}

export interface Series {
  label: string;
  table: "stats" | "metrics" | "timings";
  steps: number[];
  values: Float[];
  signal: string | null;
  is_of_layer: boolean;
}

export interface Evidence {
  series: Series[];
  leak_map: LeakMap | null;
}

// These two are facts: see docs/format.md.
export interface LeakMap {
  kind: string;
  reason?: string;
  unit: string;
  edges: number[];
  moved: ((Float | null)[] | null)[];
  forbidden: string[];
}

export interface Example {
  step: number;
  first: number;
  length: number;
  offset: number | null;
  states: string;
  labelled: string;
  losses: (Float | null)[];
  pieces?: string[];
  labels?: string[];
}
