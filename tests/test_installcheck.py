import subprocess

from harness.cluster import PG_CONFIG, ROOT


def test_the_sql_suite_passes(cluster):
    make = ["make", "--silent", "installcheck", f"PG_CONFIG={PG_CONFIG}"]
    done = subprocess.run(make, cwd=ROOT, env=cluster.environment, text=True, capture_output=True)
    differences = ROOT / "target" / "pg_regress" / "regression.diffs"
    assert done.returncode == 0, differences.read_text() if differences.exists() else done.stdout + done.stderr
