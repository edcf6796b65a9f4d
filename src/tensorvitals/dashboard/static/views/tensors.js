/** @type {import("../views.js").View} */
export const tensors = { id: "tensors", title: "Tensors", open: () => async () => {} };
