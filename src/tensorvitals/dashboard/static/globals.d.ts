// In the HTML report: each question that the file can answer.
declare var ANSWERS:
  | { route: string; asked: Record<string, string>; answer?: unknown; error?: string }[]
  | undefined;
