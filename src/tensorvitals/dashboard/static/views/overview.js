/** @type {import("../views.js").View} */
export const overview = { id: "overview", title: "Overview", open: () => async () => {} };
