// Shows openapi.json, with a form that sends each request.

import { signed } from "./api.js";
import "./theme.js";
import { button, fill, h } from "./dom.js";
import { facts } from "./widgets/table.js";

const described = await fetch(signed("openapi.json"));
// The portal has the form to sign in.
if (described.status === 401) location.replace("./");
const specification = await described.json();

function resolved(schema) {
  if (schema.$ref) return resolved(specification.components.schemas[schema.$ref.split("/").at(-1)]);
  const alternatives = schema.anyOf?.filter(({ type }) => type !== "null");
  return alternatives?.length === 1 ? { ...resolved(alternatives[0]), description: schema.description } : schema;
}

function typeName(schema) {
  const { anyOf, enum: members, format, type } = resolved(schema);
  if (anyOf)
    return anyOf
      .filter((each) => each.type !== "null")
      .map(typeName)
      .join(" | ");
  return members?.join(" | ") ?? format ?? type;
}

/** Each leaf field under `schema`, as [dotted name, type and meaning]. */
function fields(schema, path = "", isRequired = false) {
  const { items, properties, required = [], description = schema.description } = resolved(schema);
  if (items) return fields({ ...items, description }, `${path}[]`, isRequired);
  if (!properties)
    return [[path, [typeName(schema), isRequired && "required", description].filter(Boolean).join(" · ")]];
  return Object.entries(properties).flatMap(([name, inner]) =>
    fields(inner, path ? `${path}.${name}` : name, required.includes(name)),
  );
}

/** A route that gives bytes, such as a video. It takes its arguments in the address. */
function download([path, { get }]) {
  const parameters = get.parameters.flatMap(({ name, schema, required }) => fields(schema, name, required));
  return h(
    "details.panel.operation",
    {},
    h("summary", {}, h("code", {}, `GET ${path}`), h("span", {}, get.operationId)),
    h("div", {}, h("p", {}, get.description), h("h2", {}, "Parameters"), facts(parameters)),
  );
}

function operation([path, { post }]) {
  const [request, response] = [post.requestBody, post.responses[200]].map(
    ({ content }) => content["application/json"].schema,
  );
  const { required = [], examples } = resolved(request);
  const example = examples?.[0] ?? Object.fromEntries(required.map((name) => [name, name === "runs" ? [""] : ""]));
  const body = h("textarea", {
    value: JSON.stringify(example, null, 2),
    spellcheck: false,
    "aria-label": "Request body",
  });
  const output = h("pre", { hidden: true });
  const send = async () => {
    const answer = await fetch(signed(path.slice(1)), {
      method: "POST",
      headers: { "Content-Type": "application/json" },
      body: body.value,
    });
    fill(output, `${answer.status} ${answer.statusText}\n${JSON.stringify(await answer.json(), null, 2)}`).hidden =
      false;
  };
  const notRequired = ([name, meaning]) => [name, meaning.replace(" · required", "")];
  return h(
    "details.panel.operation",
    {},
    h("summary", {}, h("code", {}, `POST ${path}`), h("span", {}, post.operationId)),
    h(
      "div",
      {},
      h("p", {}, post.description),
      [h("h2", {}, "Request"), facts(fields(request))],
      [h("h2", {}, "Response"), facts(fields(response).map(notRequired))],
      [h("h2", {}, "Try it"), body, button("Send", send), output],
    ),
  );
}

const brand = h("a.brand", { href: "./" }, h("img", { src: "portal/icon.svg", alt: "" }), "metrana");
fill(
  document.body,
  h(
    "header.top",
    {},
    brand,
    h("h1", {}, "JSON API"),
    h("span.extent", {}, h("a", { href: "openapi.json" }, "openapi.json")),
  ),
  h(
    "main.reference.stack",
    {},
    h("p", {}, specification.info.description),
    Object.entries(specification.paths).map((route) => (route[1].post ? operation : download)(route)),
  ),
);
