/** @type {import("../views.js").View} */
export const compare = { id: "compare", title: "Compare", open: () => async () => {} };
