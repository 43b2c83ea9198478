import subprocess
import sys


def test_the_demo_prints_its_findings_and_saves_a_picture(tmp_path):
    output = subprocess.check_output([sys.executable, "-m", "sokolstat"], cwd=tmp_path, text=True)
    rows = [line.split() for line in output.splitlines()]
    [okun] = [row for row in rows if row[:2] == ["gdp_growth", "unemployment"]]
    assert float(okun[2]) < 0
    assert "SURE is least at penalty" in output and "tbill_rate held at 8" in output
    assert (tmp_path / "sokolstat-demo.png").stat().st_size > 10_000
