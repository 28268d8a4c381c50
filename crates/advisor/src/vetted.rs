//! Reads vetted.txt, which lists what the differential test has shown of each operator class.

/// The variants are ordered from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Soundness {
    Harmless,
    Untested,
    /// Some value makes a write or a scan fail.
    Raises,
    /// Some value makes a scan return other rows than it should.
    LosesRows,
}

/// Returns each class's extension, access method and name, with its soundness. Built-in classes have the extension
/// `core`.
pub fn classes() -> impl Iterator<Item = ([&'static str; 3], Soundness)> {
    let paragraphs = include_str!("vetted.txt").split("\n\n").filter(|paragraph| !paragraph.starts_with('#'));
    paragraphs.flat_map(|paragraph| {
        let mut words = paragraph.split_whitespace();
        let [finding, extension, method] = std::array::from_fn(|_| words.next().expect("a heading has three words"));
        let soundness = match finding {
            "harmless" => Soundness::Harmless,
            "raises" => Soundness::Raises,
            "loses" => Soundness::LosesRows,
            other => unreachable!("vetted.txt has the finding {other}"),
        };
        words.map(move |name| ([extension, method, name], soundness))
    })
}
