// What profile/summary answers: see analysis/performance/summary.py.

export interface Advice {
  message: string;
  action: string;
  gain: number | null;
  basis: string;
  is_urgent: boolean;
}

export interface Steps {
  parts: string[];
  ranks: { rank: number; parts: Record<string, number>; mean: number; p95: number }[];
  slow_rank: { rank: number; part: string } | null;
}

/** What profile/history answers, in seconds and bytes. */
export type History = Record<"parts" | "memory", { name: string; x: number[]; y: number[] }[]>;

export interface Deep {
  rank: number;
  started: number;
  first_step: number;
  last_step: number;
  predates_resume: boolean;
  step_seconds: number;
  total_seconds: number;
  streams: number;
  distinct_ops: number;
  executions: number;
  modules: {
    name: string;
    type: string;
    own_forward_seconds: number;
    own_backward_seconds: number;
  }[];
  ops: ({ name: string; calls: number } & Record<
    `${"forward" | "backward" | "optimizer" | "other"}_seconds`,
    number
  >)[];
}

export interface Cost {
  name: string;
  is_leaf: boolean;
  forward_flops: number;
  backward_flops: number;
  forward_bytes: number;
  backward_bytes: number;
  activation_bytes: number;
  bound: string | null;
  share_of_peak: number | null;
}

export interface Group {
  ops: string[];
  phase: string;
  modules: string[];
  count: number;
  saved_seconds: number;
}

export interface Prediction {
  cap_mb: number | null;
  sizes_mb: number[];
  step_seconds: number;
  exposed_seconds: number;
}

export interface Performance {
  advice: Advice[];
  problems: string[];
  steps: Steps | null;
  profile: { ranks: Deep[]; missing_ranks: number[]; steps_since: number } | null;
  costs: { modules: Cost[]; not_traced: string | null } | null;
  fusion: { groups: Group[] } | null;
  buckets: {
    why_unknown: string | null;
    plan: { present: Prediction; candidates: Prediction[] } | null;
  } | null;
}
