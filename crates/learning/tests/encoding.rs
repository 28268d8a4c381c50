//! Tests the paper's worked example. The example of its index-set trie is among the advisor's tests.

use stis_learning::encoding::{CLAUSES, HASHED, Vocabulary};

use advisor::workload::{Price, Statement};
use advisor::{Clause, Index, Key, Method, Operand, Scan};

const COLUMNS: Vocabulary = Vocabulary { width: 4, place: |column| "abcd".find(column).expect("a column") };

fn select(scans: &[&[(Clause, &str)]]) -> Statement {
    let scan = |mentions: &&[(Clause, &str)]| Scan {
        mentions: mentions.iter().map(|&(clause, it)| (clause, it.into())).collect(),
        ..Scan::default()
    };
    let price = Price { cost: 1.0, time: 1.0 };
    Statement {
        calls: 1.0,
        share: 1.0,
        price,
        milliseconds: None,
        scans: scans.iter().map(scan).collect(),
        writes: Vec::new(),
    }
}

fn digits(bits: &[f32], kinds: usize) -> String {
    let text: String = bits.iter().map(f32::to_string).collect();
    format!("{} {}", &text[..kinds], &text[kinds..])
}

#[test]
fn selecting_b_and_d_joined_on_a_and_c_and_ordered_by_a() {
    use Clause::*;
    let statement = select(&[&[(Target, "b"), (Join, "a"), (OrderBy, "a")], &[(Target, "d"), (Join, "c")]]);
    assert_eq!(digits(&COLUMNS.head(&statement), 4), "0010 0101");
    let clauses: Vec<_> =
        CLAUSES.iter().rev().filter_map(|&it| COLUMNS.clause(&statement, it)).map(|it| digits(&it, 5)).collect();
    assert_eq!(clauses, ["00001 1010", "00010 1000"]);
}

#[test]
fn a_path_keeps_the_order_of_its_columns() {
    let btree = |columns: [&str; 2]| Index::new(0, Method::Btree, &columns.map(|it| Key::plain(Operand::column(it))));
    assert_eq!(COLUMNS.path(&btree(["c", "a"])), [0.5, 0.0, 1.0, 0.0]);
}

#[test]
fn any_number_of_columns_takes_the_same_width() {
    let names: Vec<_> = (0..10_000).map(|number| format!("c{number}")).collect();
    let wide: Vec<_> = names.iter().map(|name| (Clause::Target, name.as_str())).collect();
    assert_eq!(HASHED.head(&select(&[&wide])).len(), HASHED.head(&select(&[&wide[..1]])).len());
}
