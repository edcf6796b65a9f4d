/** @type {import("../views.js").View} */
export const runs = { id: "runs", title: "Runs", open: () => async () => {} };
