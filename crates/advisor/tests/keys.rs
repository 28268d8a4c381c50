use stis_advisor::keys::{Group, Occurrence, groups};

const PAGES: u64 = 20_000;
const ROWS_PER_PAGE: u64 = 100;

/// Returns the distinct keys and the rows, as estimated from one page in fifty.
fn estimate(key_of_row: impl Fn(u64) -> u64) -> (f64, f64) {
    let mut random = fastrand::Rng::with_seed(1);
    let pages = random.choose_multiple(0..PAGES, PAGES as usize / 50);
    let rows = pages.iter().flat_map(|page| page * ROWS_PER_PAGE..(page + 1) * ROWS_PER_PAGE);
    let sample = rows.map(|row| Occurrence { page: (row / ROWS_PER_PAGE) as u32, hash: key_of_row(row), bytes: 16 });
    let found = groups(sample, 0.02);
    (found.iter().map(|group| group.keys).sum(), found.iter().map(Group::rows).sum())
}

#[test]
fn distinct_keys_are_estimated_whether_scattered_or_clustered() {
    let scattered = |row, keys| fastrand::Rng::with_seed(row).u64(..keys);
    let cases: [(&dyn Fn(u64) -> u64, f64); 6] = [
        (&|row| row, 2e6),
        (&|row| row / 10, 2e5),
        (&|row| row / 3000, 667.0),
        (&|row| scattered(row, 7), 7.0),
        (&|row| scattered(row, 200_000), 2e5),
        (&|row| if row % 2 == 0 { 0 } else { row }, 1e6),
    ];
    for (key_of_row, distinct) in cases {
        let (keys, rows) = estimate(key_of_row);
        assert!((keys / distinct - 1.0).abs() < 0.2, "{keys} for {distinct}");
        assert!((rows / 2e6 - 1.0).abs() < 1e-9);
    }
}
