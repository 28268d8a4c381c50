use stis_report::{Report, StatementRow, TrialRow, in_ascii, render};

#[test]
fn any_text_and_any_number_make_a_page() {
    let text = "</code><script>车";
    let odd = [f64::NAN, f64::INFINITY, -1.0, 0.0, 0.0, 1e15];
    for value in odd {
        let report = Report {
            database: text.into(),
            statements: vec![StatementRow { text: text.into(), share: value, calls: value, milliseconds: value }],
            gains: vec![(value, value); 2],
            budget_megabytes: value,
            drifts: vec![(value, value)],
            trials: vec![TrialRow { subject: text.into(), predicted: value, measured: value }],
            losses: vec![value],
            ..Report::default()
        };
        // The page's own words must be ASCII, since they are joined with text in any encoding.
        assert!(render(&report).replace('车', "").is_ascii());
        let page = in_ascii(&render(&report));
        assert_eq!(page.matches("&lt;/code&gt;&lt;script&gt;&#36710;").count(), 4);
        assert!(page.contains(".bar {") && page.contains("<span class=\"bar\">"));
        assert!(page.is_ascii() && !page.contains("<script") && page.matches("<svg").count() == 5);
    }
}
