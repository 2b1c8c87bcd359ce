"""Makes the C++ structs, their JSON names and the tables of fields from schema.py. CMake runs it.

Usage: generate.py HEADER_FOLDER TABLES.md
"""

import ast
import json
import sys
from dataclasses import dataclass
from pathlib import Path

SCHEMA = Path(__file__).with_name("schema.py")
SOURCE = SCHEMA.read_text(encoding="utf-8")
NOTICE = "Made from core/trace/schema.py. Change that file, and not this one."

# Each plain type of the schema, in C++ and in the tables.
PLAIN_TYPES = {
    "bool": ("bool", "boolean"),
    "int": ("int64_t", "integer"),
    "float": ("double", "number"),
    "str": ("std::string", "text"),
    "Digest": ("Digest", "digest"),
    "Shape": ("Shape", "shape"),
    "Runs": ("Runs", "runs"),
    "IntArray": ("IntArray", "nested lists of integer"),
    "Float": ("float", "float"),
    "FloatList": ("std::vector<float>", "floats"),
    "FloatArray": ("FloatArray", "floats"),
}
NEEDS_ZERO = {"bool", "int64_t", "double", "float", "Digest"}


@dataclass
class Field:
    name: str
    stored_name: str | None
    type: ast.expr
    default: ast.expr | None
    comment: str


def camel(name: str) -> str:
    first, *rest = name.split("_")
    return first + "".join(word.capitalize() for word in rest)


def constant_name(name: str) -> str:
    return camel(f"k_{name.lower()}")


def comment_of(node: ast.stmt) -> str:
    """The comment at the end of its line, or else those just above it."""
    lines = SOURCE.splitlines()
    if trailing := lines[node.lineno - 1].partition("  # ")[2]:
        return trailing
    above: list[str] = []
    for line in reversed(lines[: node.lineno - 1]):
        if not line.lstrip().startswith("# "):
            break
        above.insert(0, line.lstrip()[2:])
    return " ".join(above)


def fields_of(record: ast.ClassDef) -> list[Field]:
    fields = []
    for node in record.body:
        match node:
            case ast.AnnAssign(ast.Name(name), annotation, default) if not name.isupper():
                stored_name: str | None = name
                match annotation:
                    case ast.Subscript(ast.Name("Unstored"), inner):
                        annotation, stored_name = inner, None
                    case ast.Subscript(ast.Name("Annotated"), ast.Tuple([inner, ast.Constant(str(other))])):
                        annotation, stored_name = inner, other
                fields.append(Field(name, stored_name, annotation, default, comment_of(node)))
    return fields


def kind_of(record: ast.ClassDef) -> str | None:
    """The `kind` under which it is stored in the table of attachments."""
    for node in record.body:
        match node:
            case ast.AnnAssign(ast.Name("KIND"), _, ast.Constant(str(kind))):
                return kind
    return None


def choices_of(annotation: ast.expr) -> list[str]:
    match annotation:
        case ast.Subscript(ast.Name("Literal"), choices):
            return list(ast.literal_eval(choices))
    return []


def type_names(annotation: ast.expr) -> tuple[str, str]:
    """In C++, and in the tables."""
    match annotation:
        case ast.Name(name):
            return PLAIN_TYPES.get(name, (name, f"[{name}](#{name.lower()})"))
        case ast.BinOp(inner, ast.BitOr(), ast.Constant(None)):
            return f"std::optional<{type_names(inner)[0]}>", type_names(inner)[1]
        case ast.Subscript(ast.Name("OrEmpty"), inner):
            return type_names(inner)
        case ast.Subscript(ast.Name("list" | "Sequence" | "MutableSequence"), inner):
            return f"std::vector<{type_names(inner)[0]}>", f"list of {type_names(inner)[1]}"
        case ast.Subscript(ast.Name("dict"), ast.Tuple([ast.Name("str"), inner])):
            return f"std::map<std::string, {type_names(inner)[0]}>", f"{type_names(inner)[1]} by name"
    sys.exit(f"{SCHEMA}:{annotation.lineno}: a trace cannot store the type {ast.unparse(annotation)}")


def member(field: Field) -> str:
    if choices := choices_of(field.type):
        enum = camel(f"_{field.name}")
        default = ast.literal_eval(field.default) if field.default else choices[0]
        return (
            f"enum class {enum} : std::uint8_t {{ {', '.join(each.capitalize() for each in choices)} }};\n"
            f"    friend constexpr auto namesOf({enum}) {{ return std::array{{{json.dumps(choices)[1:-1]}}}; }}\n"
            f"    {enum} {camel(field.name)} = {enum}::{default.capitalize()};"
        )
    cpp_type = type_names(field.type)[0]
    match field.default:
        case ast.Constant(True):
            sys.exit(f"{SCHEMA}:{field.type.lineno}: false is stored as absent, so it must be the default")
        case ast.Name(name):
            start = f" = {constant_name(name)}"
        case ast.Constant() | ast.Tuple() | ast.UnaryOp() if value := ast.literal_eval(field.default):
            start = "{" + json.dumps(value).strip("[]") + "}"
        case _:
            start = "{}" if cpp_type in NEEDS_ZERO else ""
    return f"{cpp_type} {camel(field.name)}{start};" + (f"  // {field.comment}" if field.comment else "")


def struct(record: ast.ClassDef) -> str:
    lines = [f'static constexpr const char* kKind = "{kind}";'] if (kind := kind_of(record)) else []
    lines += map(member, fields_of(record))
    lines.append(f"bool operator==(const {record.name}&) const = default;")
    comment = f"/// {text}\n" if (text := ast.get_docstring(record)) else ""
    return f"{comment}struct {record.name} {{\n" + "".join(f"    {line}\n" for line in lines) + "};\n"


def visitor(record: ast.ClassDef) -> str:
    stored = [each for each in fields_of(record) if each.stored_name]
    calls = "".join(f'    field("{each.stored_name}", value.{camel(each.name)});\n' for each in stored)
    return f"template <typename Visit>\nvoid of({record.name}& value, Visit&& field) {{\n{calls}}}\n"


def table(record: ast.ClassDef) -> str:
    about = ast.get_docstring(record) or ""
    if kind := kind_of(record):
        about += f" It is an attachment of the kind `{kind}`."
    lines = [f"## {record.name}", "", about, "", "| Field | Type | Meaning |", "|---|---|---|"]
    for field in fields_of(record):
        if field.stored_name:
            kind = " or ".join(f"`{each}`" for each in choices_of(field.type)) or type_names(field.type)[1]
            lines.append(f"| `{field.stored_name}` | {kind} | {field.comment} |")
    return "\n".join(lines) + "\n"


def constants(module: ast.Module) -> str:
    lines = []
    for node in module.body:
        match node:
            case ast.Assign([ast.Name(name)], ast.Constant() | ast.UnaryOp() as given):
                value = ast.literal_eval(given)
                cpp_type = "const char*" if isinstance(value, str) else "int64_t"
                lines.append(f"inline constexpr {cpp_type} {constant_name(name)} = {json.dumps(value)};\n")
    return "".join(lines)


def header(includes: list[str], namespace: str, parts: list[str]) -> str:
    included = "".join(f"#include {each}\n" for each in includes)
    return "\n".join([f"// {NOTICE}\n#pragma once\n", included, f"namespace {namespace} {{\n", *parts, "}\n"])


def write(path: Path, text: str) -> None:
    """An unchanged header keeps its date, so that nothing is compiled again."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.exists() or path.read_text(encoding="utf-8") != text:
        path.write_text(text, encoding="utf-8")


def main(headers: Path, tables: Path) -> None:
    module = ast.parse(SOURCE)
    records = [node for node in module.body if isinstance(node, ast.ClassDef)]
    includes = ["<array>", "<map>", "<optional>", "<string>", "<vector>", '"core/trace/digest.h"']
    write(headers / "schema.h", header(includes, "genscope", [constants(module), *map(struct, records)]))
    write(headers / "fields.h", header(['"core/trace/schema.h"'], "genscope::fields", list(map(visitor, records))))
    write(tables, "\n".join([f"# The fields of a trace\n\n{NOTICE}\n", *map(table, records)]))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
