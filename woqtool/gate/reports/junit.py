"""The report as JUnit XML, for CI servers: a test suite for each variant, and a test case for each check."""

from collections import Counter
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from woqtool.base.text import describe_tested, figure, printable
from woqtool.gate.recipe import task_of
from woqtool.gate.report import RunReport, VariantReport
from woqtool.gate.reports.tables import audit_notes, describe


def render(report: RunReport) -> str:
    root = Element("testsuites", name=printable(report.recipe))
    root.extend(_suite(variant, report) for variant in report.variants)
    _count(root)
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="unicode", xml_declaration=True) + "\n"


def _suite(variant: VariantReport, run: RunReport) -> Element:
    name = printable(variant.name)
    suite = Element("testsuite", name=name)
    seen: Counter[str] = Counter()

    def add_case(title: str, outcome: str | None, message: str, lines: list[str | None]) -> None:
        seen[title] += 1
        title += f" ({seen[title]})" if seen[title] > 1 else ""
        case = SubElement(suite, "testcase", classname=name, name=printable(title))
        body = SubElement(case, outcome, message=printable(message)) if outcome else SubElement(case, "system-out")
        body.text = printable("\n".join(filter(None, [message, *lines])))

    findings = [f"{f['layer']} ({f['stage']}): {f['message']}" for f in variant.findings]
    if_undecided = "failure" if variant.exit_code == 1 else "skipped"
    tested = {task: describe_tested(task, facts, run.context_of(task)) for task, facts in variant.tested.items()}
    for check in variant.checks:
        rule = f"{check.rule} {check.against}" if check.rule == "no_worse_than" else check.rule
        message = f"{check.metric} is {figure(check.value)} and must be {check.requirement}"
        outcome = {"passed": None, "failed": "failure", "undecided": if_undecided}[check.verdict]
        lines = [describe(check.comparison), check.note, tested.get(task_of(check.metric))]
        lines += [variant.diagnosis, *findings] if outcome else []
        add_case(f"{check.metric} {rule}", outcome, f"{check.verdict.capitalize()}: {message}", lines)
    if findings:
        add_case("audit", None if variant.reference else "failure", variant.diagnosis or "", [*findings])
    if variant.status in ("skipped", "error"):
        add_case("runs", variant.status, variant.reason or "", [])
    elif variant.why_unaudited:
        add_case("audit", if_undecided, f"Undecided. {variant.why_unaudited}", [])
    elif variant.unheld:
        add_case("accuracy", if_undecided, f"Undecided. {variant.unheld}", [])
    elif not seen:
        add_case("runs", None, "", [])
    disclosed = [*tested.values(), *audit_notes(variant), *(f"Notice: {notice}" for notice in variant.notices)]
    disclosed += [f"{metric} is {figure(value)}, which is ruinous." for metric, value in variant.allowed_ruin.items()]
    disclosed += ["No gate or lock holds its accuracy."] if variant.passed and not variant.held else []
    SubElement(suite, "system-out").text = printable("\n".join(disclosed))
    _count(suite)
    return suite


def _count(element: Element) -> None:
    for attribute, tag in {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}.items():
        element.set(attribute, str(len(element.findall(f".//{tag}"))))
