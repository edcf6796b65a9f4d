/** @type {import("../views.js").View} */
export const layers = { id: "layers", title: "Layers", open: () => async () => {} };
