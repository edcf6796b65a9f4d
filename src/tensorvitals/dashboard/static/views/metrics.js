/** @type {import("../views.js").View} */
export const metrics = { id: "metrics", title: "Metrics", open: () => async () => {} };
