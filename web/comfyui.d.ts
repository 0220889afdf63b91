// The parts of ComfyUI's front end that the widget uses. The server provides these modules at run time.

type NodeOutput = { critic_review?: string[]; critic_review_id?: string[] } | undefined;

interface Graph {
  id: string;
  extra: { imagecritic_view?: number[] };
}

interface GraphNode {
  id: number | string;
  graph: Graph | null;
  onAdded?(graph: Graph): void;
  onExecuted?(output: NodeOutput): void;
  onRemoved?(): void;
  addDOMWidget(
    name: string,
    type: string,
    element: HTMLElement,
    options: { getValue(): string; setValue(value: string): void; getMinHeight(): number; hideOnZoom: boolean },
  ): unknown;
}

declare module "*/scripts/app.js" {
  export const app: {
    rootGraph: Graph;
    canvas: {
      ds: { fitToBounds(bounds: number[], options: { zoom: number }): void };
      emitBeforeChange(): void;
      emitAfterChange(): void;
    };
    registerExtension(extension: {
      name: string;
      getCustomWidgets(): Record<string, (node: GraphNode, inputName: string) => unknown>;
      setup(): void;
      onNodeOutputsUpdated(outputs: Record<string, NodeOutput>): void;
      afterConfigureGraph(): void;
    }): void;
  };
}

declare module "*/scripts/api.js" {
  export const api: {
    apiURL(route: string): string;
    addEventListener(
      type: "executed",
      listener: (event: CustomEvent<{ node: string; output: NodeOutput; workflow_id?: string }>) => void,
    ): void;
  };
}

declare module "*/imagecritic/viewer.js" {
  export const Viewer: typeof import("../critic_core/reporting/web/viewer.js").Viewer;
}
