mod common;

use common::{btree, seeded};
use proptest::prelude::*;
use stis_advisor::{Index, IndexSet, Key, Method, Operand};

#[test]
fn the_papers_example() {
    let mut set = IndexSet::from_iter([btree(1, "ab")]);
    assert_eq!(set.add(btree(1, "abc")), Some(vec![btree(1, "ab")]));
    assert_eq!(set.add(btree(1, "ab")), None);
    assert_eq!(set.add(btree(1, "abe")), Some(vec![]));
    assert!(set.remove(&btree(1, "abc")));
    assert!(!set.remove(&btree(1, "ab")));
    assert_eq!(set.iter().collect::<Vec<_>>(), [&btree(1, "abe")]);
}

#[test]
fn a_prefix_must_agree_in_method_direction_class_and_predicate() {
    let wide = btree(1, "abc");
    let gist = |index| Index { method: Method::Gist, ..index };
    let changed = |place: usize, change: fn(Key) -> Key| {
        let mut keys = btree(1, "ab").keys;
        keys[place] = change(keys[place].clone());
        Index::new(1, Method::Btree, &keys)
    };
    let descending = |key| Key { descending: true, nulls_first: true, ..key };
    let set = IndexSet::from_iter([wide.clone(), gist(wide)]);
    for other in [
        btree(2, "ab"),
        gist(btree(1, "ab")),
        changed(1, descending),
        changed(0, |key| Key { class: Some("text_pattern_ops".into()), ..key }),
        btree(1, "ab").restricted_to([Operand::column("live")]),
        btree(1, "ab").including([&Operand::column("z")]),
    ] {
        assert_eq!(set.covering(&other), None, "{}", other.definition());
    }
    let mirror: Vec<_> = btree(1, "ab").keys.into_iter().map(descending).collect();
    assert!(set.covering(&Index::new(1, Method::Btree, &mirror)).is_some());
    assert!(set.covering(&btree(1, "a").including([&Operand::column("c")])).is_some());
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn members_cover_all_that_was_added_and_not_each_other(added in prop::collection::vec(("[a-c]{1,3}", "[b-d]?"), 0..20)) {
        let index = |(keys, included): &(String, String)| btree(1, keys).including(btree(1, included).stored());
        let mut set: IndexSet = added.iter().map(index).collect();
        prop_assert!(added.iter().all(|it| set.covering(&index(it)).is_some()));
        let members: Vec<_> = set.iter().cloned().collect();
        prop_assert!(members.iter().all(|member| members.iter().filter(|other| other.covers(member)).count() == 1));
        prop_assert!(members.iter().all(|member| set.remove(member)));
        prop_assert_eq!(set, IndexSet::default());
    }
}
