// Predicted speed against memory budget.

class BudgetCurve extends Chart {
  static TOP = 12;
  static AXIS_HEIGHT = 24;

  constructor() {
    super("curve", 270);
    const point = (bytes, speed, name, title) => ({ bytes, speed, name, title });
    this.curves = figures.budget_curves.map(({ host_memory, points }, index) => {
      // Null stands for as much as the plan can use.
      const host = host_memory === null ? " and ample host memory" : "";
      const flag = host_memory ? ` --host-memory ${size(host_memory).replace(" ", "")}` : host;
      return points.map(({ memory_budget: budget, predicted_tokens_per_second: speed, estimated }) => {
        const verb = estimated ? "Estimated" : "Predicted";
        const title = `${verb} with --memory-budget ${size(budget).replace(" ", "")}${flag}`;
        return point(budget, speed, index ? "park" : "keep", title);
      });
    });
    const { peak_bytes, predicted_tokens_per_second, published, job } = figures;
    const own = this.curves[0].find((each) => each.bytes === job.memory_budget);
    this.marks = [point(own?.bytes ?? peak_bytes, predicted_tokens_per_second, "ink", "This plan")];
    if (published) {
      const title = `Published: ${published.source}`;
      this.marks.push(point(published.peak_bytes, published.tokens_per_second, "quiet", title));
    }
    this.rows = [...this.curves, this.marks].filter((row) => row.length);
    this.points = [...this.marks, ...this.curves.flat()];
    this.bytes = this.rangeOf("bytes", 0.03);
    this.speeds = this.rangeOf("speed", 0.15);
  }

  rangeOf(key, margin) {
    const values = this.points.map((point) => point[key]);
    const [low, high] = [Math.min(...values), Math.max(...values)];
    const room = margin * Math.max(high - low, 0.1 * high);
    return [low - room, high + room];
  }

  x(bytes) {
    return GUTTER + ((bytes - this.bytes[0]) / (this.bytes[1] - this.bytes[0])) * (this.width - GUTTER);
  }

  y(speed) {
    const room = this.height - BudgetCurve.TOP - BudgetCurve.AXIS_HEIGHT;
    return BudgetCurve.TOP + ((this.speeds[1] - speed) / (this.speeds[1] - this.speeds[0])) * room;
  }

  paint() {
    this.rule(...this.speeds, whole);
    for (const bytes of ticks(...this.bytes, this.width / 110).values) {
      this.fill(
        "rule",
        Math.round(this.x(bytes)),
        BudgetCurve.TOP,
        1,
        this.y(this.speeds[0]) - BudgetCurve.TOP,
      );
      if (this.x(bytes) < this.width - 20) this.write(size(bytes), this.x(bytes), this.height - 10, "center");
    }
    for (const points of this.curves.filter((each) => each.length)) {
      this.pen.beginPath();
      for (const { bytes, speed } of points) this.pen.lineTo(this.x(bytes), this.y(speed));
      Object.assign(this.pen, { strokeStyle: tone(points[0].name), lineWidth: 2 }).stroke();
      for (const point of points) this.paintDot(point, 3);
    }
    for (const mark of this.marks) {
      const onRight = this.x(mark.bytes) > this.width / 2;
      const x = this.x(mark.bytes) + (onRight ? -4 : 4);
      this.paintDot(mark, 5);
      this.write(mark.title, x, this.y(mark.speed) + 15, onRight ? "right" : "left", mark.name);
    }
    const { item } = this.cursor;
    if (item) this.outline(this.x(item.bytes) - 6, this.y(item.speed) - 6, 12, 12);
  }

  paintDot({ bytes, speed, name }, radius) {
    this.pen.beginPath();
    this.pen.arc(this.x(bytes), this.y(speed), radius, 0, 2 * Math.PI);
    this.pen.fillStyle = tone(name);
    this.pen.fill();
  }

  describe(x, y) {
    const distance = (point) => Math.hypot(this.x(point.bytes) - x, this.y(point.speed) - y);
    const nearest = this.points.reduce((best, point) => (distance(point) < distance(best) ? point : best));
    return distance(nearest) < 40 ? this.explain(nearest) : null;
  }

  explain({ title, speed, bytes }) {
    return [title, `${whole(speed)} tokens/s in ${size(bytes)}`];
  }

  extent(point) {
    return [point.bytes, point.bytes];
  }
}

if (element("curve")) new BudgetCurve();
