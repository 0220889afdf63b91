// Runs in ComfyUI's page. It lays out rows of columns of nodes, and returns the canvas graph and the API graph.
async (rows) => {
  const GAP = 30;
  const ROW_GAP = 50;
  // The space for the front end's toolbars around the initial view, in graph units.
  const MARGIN = { left: 60, top: 115, right: 0, bottom: 55 };
  const WINDOW = { width: 1440, height: 860 };

  const graph = app.graph;
  graph.clear();
  const specs = rows.flat(2);
  const nodes = {};
  for (const { key, classType, title, widgets, models } of specs) {
    const node = LiteGraph.createNode(classType);
    nodes[key] = node;
    graph.add(node);
    if (title) node.title = title;
    if (models.length) node.properties.models = models;
    for (const [name, value] of Object.entries(widgets)) node.widgets.find((each) => each.name === name).value = value;
    // A seed that changed at each run would defeat the cache.
    for (const widget of node.widgets ?? []) if (widget.name === "control_after_generate") widget.value = "fixed";
  }
  for (const { key, links } of specs)
    for (const [name, [source, output]] of Object.entries(links))
      if (!nodes[source].connect(output, nodes[key], name)) throw new Error(`Cannot link ${source} to ${key}.${name}`);
  // Autogrow inputs are updated on a later frame.
  await new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve, 100)));

  let top = 0;
  const rowSizes = rows.map((columns) => {
    let x = 0;
    let bottom = top;
    for (const column of columns) {
      const widths = column.flatMap(({ key, minSize }) => [minSize[0], nodes[key].computeSize()[0]]);
      const width = Math.ceil(Math.max(...widths));
      let y = top;
      for (const { key, minSize } of column) {
        nodes[key].pos = [x, y + LiteGraph.NODE_TITLE_HEIGHT];
        nodes[key].setSize([width, Math.max(minSize[1], nodes[key].computeSize()[1])]);
        y += LiteGraph.NODE_TITLE_HEIGHT + nodes[key].size[1] + GAP;
      }
      x += width + GAP;
      bottom = Math.max(bottom, y - GAP);
    }
    const size = [x - GAP, bottom - top];
    top = bottom + ROW_GAP;
    return size;
  });

  const { workflow, output } = await app.graphToPrompt();
  const width = rowSizes[0][0] + MARGIN.left + MARGIN.right;
  const height = rowSizes[0][1] + MARGIN.top + MARGIN.bottom;
  const scale = Math.floor(100 * Math.min(WINDOW.width / width, WINDOW.height / height)) / 100;
  workflow.extra = {
    ds: { scale, offset: [MARGIN.left, MARGIN.top] },
    // web/review_widget.js fits the canvas to these bounds when the workflow is first opened.
    imagecritic_view: [-MARGIN.left, -MARGIN.top, width, height],
  };
  return JSON.parse(JSON.stringify([workflow, output]));
}
