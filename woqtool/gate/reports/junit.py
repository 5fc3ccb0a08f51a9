"""A suite for each variant and a case for each check, as CI servers show them."""

from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from woqtool.gate.report import RunReport, VariantReport
from woqtool.gate.reports.tables import describe
from woqtool.text import figure, printable


def render(report: RunReport) -> str:
    root = Element("testsuites", name=printable(report.recipe))
    root.extend(map(_suite, report.variants))
    _count(root)
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="unicode", xml_declaration=True) + "\n"


def _suite(variant: VariantReport) -> Element:
    name = printable(variant.name)
    suite = Element("testsuite", name=name)
    for check in variant.checks:
        rule = f"{check.rule} {check.against}" if check.rule == "no_worse_than" else check.rule
        case = SubElement(suite, "testcase", classname=name, name=printable(f"{check.metric} {rule}"))
        message = f"{check.metric} is {figure(check.value)} and must be {check.requirement}"
        lines = [message, describe(check.comparison), check.note]
        if not check.passed:
            lines += [variant.diagnosis, *(f"{f['layer']} ({f['stage']}): {f['message']}" for f in variant.findings)]
        attributes = {} if check.passed else {"message": printable(message)}
        SubElement(case, "system-out" if check.passed else "failure", attributes).text = printable(
            "\n".join(filter(None, lines))
        )
    if variant.status in ("skipped", "error") or not variant.checks:
        case = SubElement(suite, "testcase", classname=name, name="runs")
        if not variant.passed:
            SubElement(case, variant.status, message=printable(variant.reason or ""))
    _count(suite)
    return suite


def _count(element: Element) -> None:
    for attribute, tag in {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}.items():
        element.set(attribute, str(len(element.findall(f".//{tag}"))))
