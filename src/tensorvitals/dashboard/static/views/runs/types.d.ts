import type { Float } from "../../format.js";

export interface Run {
  name: string;
  state: string;
  created: number | null;
  last_step: number | null;
  loss: Float | null;
  alarms: number;
  damaged: number;
  problem: string | null;
  imported_from: string | null;
  config: Record<string, unknown>;
}

export type Value = [value: Float, step: number];

export interface Scores {
  /** Every metric, with 1 if higher is better, -1 if lower is, and null if that is unknown. */
  signs: Record<string, number | null>;
  /** The metric that measures each run's progress. */
  measures: [run: string, metric: string, isTrainingLoss: boolean][];
  validation: string[];
  /** Of the measures, and of the metric that was asked for. */
  values: [
    run: string,
    metric: string,
    last: Value,
    recent: Value,
    lowest: Value,
    highest: Value,
  ][];
  /** Says which folders were too deep to search. */
  unsearched: string | null;
}

export interface Standing {
  last: Value;
  /** A mean, with the step from which it is taken. */
  recent: Value;
  best: Value;
  /** The one of the three that is ranked. */
  value: number;
  /** From 1. Null if the value is not finite. */
  place: number | null;
}

export interface Ranking {
  metric: string;
  by: "best" | "last" | "recent";
  sign: number;
  isTrainingLoss: boolean;
  standings: Map<string, Standing>;
}
