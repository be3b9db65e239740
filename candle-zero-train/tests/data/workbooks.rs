//! What Excel keeps apart from a cell's value: its format, and the cells that it is merged with.

use crate::formats::zipped;
use crate::model::{Model, assert_refused};

/// Each answer is a number in a format. All have the question `q`, in one merged cell.
fn workbook(answers: &[(f64, &str)]) -> Vec<u8> {
    let text = |at: &str, text: &str| format!(r#"<c r="{at}" t="inlineStr"><is><t>{text}</t></is></c>"#);
    let mut rows = format!(r#"<row r="1">{}{}</row>"#, text("A1", "question"), text("B1", "answer"));
    let (mut formats, mut styles) = (String::new(), r#"<xf numFmtId="0"/>"#.to_owned());
    for ((number, format), style) in answers.iter().zip(1..) {
        let (row, id) = (style + 1, style + 200);
        let question = if row == 2 { text("A2", "q") } else { String::new() };
        rows += &format!(r#"<row r="{row}">{question}<c r="B{row}" s="{style}"><v>{number}</v></c></row>"#);
        formats += &format!(r#"<numFmt numFmtId="{id}" formatCode="{}"/>"#, format.replace('"', "&quot;"));
        styles += &format!(r#"<xf numFmtId="{id}"/>"#);
    }
    let merged = format!(r#"<mergeCells><mergeCell ref="A2:A{}"/></mergeCells>"#, answers.len() + 1);
    let link = |kind: &str, target: &str| {
        let kind = format!("http://schemas.openxmlformats.org/officeDocument/2006/relationships/{kind}");
        format!(r#"<Relationships><Relationship Id="rId1" Type="{kind}" Target="{target}"/></Relationships>"#)
    };
    zipped(&[
        ("_rels/.rels", &link("officeDocument", "xl/workbook.xml")),
        ("xl/_rels/workbook.xml.rels", &link("worksheet", "worksheets/1.xml")),
        ("xl/workbook.xml", r#"<workbook><sheets><sheet name="A" sheetId="1" r:id="rId1"/></sheets></workbook>"#),
        ("xl/styles.xml", &format!("<styleSheet><numFmts>{formats}</numFmts><cellXfs>{styles}</cellXfs></styleSheet>")),
        ("xl/worksheets/1.xml", &format!("<worksheet><sheetData>{rows}</sheetData>{merged}</worksheet>")),
    ])
}

#[test]
fn a_number_is_learned_as_it_shows_and_a_merged_cell_belongs_to_each_row() {
    let cases = [
        (1234.5, r##""$"#,##0.00"##, "$1,234.50"),
        (-5.0, r##""$"#,##0_);[Red]\("$"#,##0\)"##, "($5)"),
        (-1234567.0, r"#,##0\ [$kr-414]", "-1,234,567 kr"),
        (123.0, r##"_($* #,##0.00_);_($* (#,##0.00);_($* "-"??_);_(@_)"##, "$123.00"),
        (2.5, r#"0.0" kg""#, "2.5 kg"),
        (-0.5, "General", "-0.5"),
        (0.375, "h:mm", "9:00"),
        (0.375, "hh:mm:ss", "09:00:00"),
        (0.5625, "h:mm AM/PM", "1:30 PM"),
        (1.5, "[h]:mm", "36:00"),
    ];
    let shown = Model::decoder().show_file("a.xlsx", workbook(&cases.map(|(number, format, _)| (number, format))));
    assert_eq!(shown, cases.map(|(.., text)| format!("<s>q« {text}</s>»")).join(" | "));
    for format in ["# ?/?", "0.00E+00", "000-0000"] {
        let refused = Model::decoder().load_named("a.xlsx", workbook(&[(0.5, format)]));
        assert_refused(refused, "row 2: cell 2 has the number format");
    }
}
